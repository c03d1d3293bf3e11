"""A setting that says where a secret is kept, so that the secret itself is in no config file, dump or log."""

import os
from pathlib import Path
from typing import Any

from pydantic import model_validator

from fabricscope.model.errors import InputError
from fabricscope.model.settings import Settings


class Secret(Settings):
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
