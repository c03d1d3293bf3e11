"""Writes the table of keys in docs/configuration.md: `python -m tests.fabricscope.settings_reference`."""

from pydantic import BaseModel

from fabricscope.config import Config
from fabricscope.model.units import format_duration
from tests.environment import REPOSITORY

PAGE = REPOSITORY / "docs" / "configuration.md"
HEADING = "## Pipeline and diagnosis keys\n"


def rows(settings, prefix):
    spelled = settings.model_dump(mode="json")
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if isinstance(value, BaseModel):
            yield from rows(value, f"{prefix}{name}.")
        else:
            is_duration = isinstance(value, int) and isinstance(spelled[name], str)
            default = format_duration(value).replace(" ", "") if is_duration else spelled[name]
            shown = "none" if default in (None, []) else f"`{default}`"
            yield f"| `{prefix}{name}` | {shown} | {' '.join(field.description.split())} |\n"


def current_page():
    config = Config()
    table = [*rows(config.pipeline, "pipeline."), *rows(config.diagnosis, "diagnosis.")]
    before = PAGE.read_text().split(HEADING)[0]
    return f"{before}{HEADING}\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(table)}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
