"""The base of everything that users configure, with errors that name the key."""

import difflib
import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError, model_validator

from fabricscope.model.errors import InputError
from fabricscope.model.units import parse_duration

Model = TypeVar("Model", bound=BaseModel)


def _nanoseconds(value: Any) -> int:
    try:
        return parse_duration(str(value))
    except InputError as error:
        raise ValueError(str(error)) from None


# Nanoseconds once validated. Input needs a unit, since a bare 5 could mean anything.
Duration = Annotated[int, BeforeValidator(_nanoseconds), PlainSerializer(lambda ns: f"{ns}ns", return_type=str)]


class Settings(BaseModel):
    """Immutable, and strict about keys, so that a misspelling is an error and not a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Secret(Settings):
    """Says where a secret is kept, so that the secret itself is in no config file, dump or log."""

    env: str | None = None
    """The environment variable that holds it."""
    file: Path | None = None
    """The file that holds it."""

    @model_validator(mode="before")
    @classmethod
    def _one_place(cls, given: Any) -> Any:
        if not isinstance(given, dict) or sum(value is not None for value in given.values()) != 1:
            raise ValueError("say where the secret is kept, as {env: NAME} or {file: PATH}")
        return given

    def reveal(self) -> str:
        """Read afresh each time, since files are rotated."""
        if self.file is None:
            place, value = f"the environment variable {self.env}", os.environ.get(self.env or "", "")
        else:
            place = f"the file {self.file}"
            try:
                value = self.file.expanduser().read_text(encoding="utf-8-sig")
            except OSError as error:
                raise InputError(f"cannot read a secret from {place}: {error.strerror}") from None
            except UnicodeError:
                raise InputError(f"cannot read a secret from {place}: it is not UTF-8 text") from None
        if not (value := value.strip("\r\n")):
            raise InputError(f"{place} should hold a secret, but is empty or not set")
        return value


def validate(model: type[Model], data: Any, source: str) -> Model:
    """`data` as a `model`, or an error with one line for each wrong key in `source`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        lines = [f"{source}: {_explain(model, problem)}" for problem in error.errors(include_input=False)]
        raise InputError("\n".join(lines)) from None


def parse_yaml(text: str, source: str) -> Any:
    """The document in `text`; an empty one is an empty mapping."""
    try:
        document = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid YAML: {error}") from None
    return {} if document is None else document


def packaged_yaml(package: str, name: str) -> Any:
    """One of our own files. The loader in C takes a tenth of the time, which every start pays."""
    return yaml.load(files(package).joinpath(name).read_bytes(), yaml.CSafeLoader)


def _explain(model: type[BaseModel], problem: Any) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(problem["loc"][-1]), _every_key(model), n=1)
        hint = f"; did you mean {close[0]}?" if close and close[0] != problem["loc"][-1] else ""
        return f"{key}: unknown key{hint}"
    if problem["type"] == "model_type":
        return f"{key or 'the top level'}: expected keys and values"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else str(message)


def _every_key(model: type[BaseModel]) -> set[str]:
    schema = model.model_json_schema(mode="serialization")
    return {key for part in (schema, *schema.get("$defs", {}).values()) for key in part.get("properties", ())}
