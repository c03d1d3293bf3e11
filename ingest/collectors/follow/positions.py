"""How far each file has been sent, so that a restart neither skips nor repeats its lines."""

import hashlib
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fabricscope.ingest.collectors.follow.files import Place
from fabricscope.ingest.readers.formats.delimited import Header
from fabricscope.model.errors import InputError, UnavailableError


class Position(BaseModel):
    places: list[Place] = []
    header: Header | None = None


class Positions:
    """A small file for each followed one and each destination."""

    def __init__(self, folder: Path | None, destination: str) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        self._folder, self._destination = folder or state / "fabricscope/positions", destination
        self._saved: dict[Path, Position] = {}

    def load(self, path: Path) -> Position:
        file = self._file(path)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._saved[path] = Position.model_validate_json(file.read_bytes()) if file.exists() else Position()
        except ValidationError:
            raise InputError(f"{file}: damaged; delete it to send {path} from its start") from None
        except OSError as error:
            raise self._unusable(error) from None
        return self._saved[path]

    def save(self, path: Path, position: Position) -> None:
        if position == self._saved.get(path):
            return
        self._saved[path], file = position, self._file(path)
        try:
            if position.places:
                with (draft := file.with_suffix(f".{os.getpid()}")).open("w") as written:
                    written.write(position.model_dump_json())
                    written.flush()
                    os.fsync(written.fileno())
                draft.replace(file)
            else:
                file.unlink(missing_ok=True)
                del self._saved[path]
        except OSError as error:
            raise self._unusable(error) from None

    def _file(self, path: Path) -> Path:
        name = hashlib.sha256(self._destination.encode() + b"\0" + os.fsencode(path.absolute())).hexdigest()
        return self._folder / f"{name[:32]}.json"

    def _unusable(self, error: OSError) -> UnavailableError:
        return UnavailableError(f"cannot keep positions in {self._folder}: {error.strerror}; give --positions DIR")
