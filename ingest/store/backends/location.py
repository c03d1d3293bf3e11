"""Where a store is kept: a folder, or a prefix in an S3 bucket. Names within it are separated by slashes."""

import errno
import os
import re
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
from deltalake.exceptions import CommitFailedError, DeltaError

from fabricscope.model.errors import FabricscopeError, InputError, UnavailableError


class Location(ABC):
    uri: str
    """Holds no secret, so it may be shown."""
    delta_options: dict[str, str] | None = None
    failures: tuple[type[Exception], ...] = (DeltaError, OSError, pa.ArrowInvalid)

    @abstractmethod
    def filesystem(self, folder: str) -> pyarrow.fs.FileSystem:
        """Rooted at that folder."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Readers see the old content or the new, never a part."""

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Writes a file whole and for good, unless it exists. Of several who try at once, only one gets True."""

    @abstractmethod
    def sync(self, folder: str, names: Iterable[str]) -> None:
        """Makes files that were written by other means survive a power cut. They need not exist."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """It need not exist."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The files directly in a folder, sorted."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raises unless several writers can safely commit here."""

    def explain(self, name: str, error: Exception) -> FabricscopeError:
        number = re.search(r"(?:os error|[Ee]rrno) (\d+)", str(error))
        cause = os.strerror(int(number[1])) if number else str(error)
        return UnavailableError(f"{self._shown(name)}: {one_line(cause)}")

    @contextmanager
    def explained(self, name: str) -> Iterator[None]:
        """Turns a failure of the storage into a message. A commit that lost a race is the caller's to retry."""
        try:
            yield
        except CommitFailedError:
            raise
        except Exception as error:
            # DuckDB wraps the failure of an Arrow dataset in an error of its own.
            if not isinstance(error, self.failures) and " failed: IOError: " not in str(error):
                raise
            # Without the cause, whose text may hold credentials.
            raise self.explain(name, error) from None

    def _shown(self, name: str) -> str:
        return f"{self.uri}/{name}" if name else self.uri


class Folder(Location):
    def __init__(self, path: Path) -> None:
        self.path, self.uri = path, str(path)

    def filesystem(self, folder: str) -> pyarrow.fs.FileSystem:
        return pyarrow.fs.SubTreeFileSystem(str(self.path / folder), pyarrow.fs.LocalFileSystem())

    def read(self, name: str) -> bytes | None:
        with self.explained(name):
            try:
                return (self.path / name).read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def write(self, name: str, content: bytes) -> None:
        file = self.path / name
        with self.explained(name):
            _make_folder(file.parent)
            descriptor, draft_name = tempfile.mkstemp(dir=file.parent, prefix=".", suffix=".tmp")
            draft = Path(draft_name)
            try:
                with os.fdopen(descriptor, "wb") as stream:
                    stream.write(content)
                _sync(draft)
                draft.chmod(0o644)
                draft.replace(file)
                _sync(file.parent)
            finally:
                draft.unlink(missing_ok=True)

    def create(self, name: str, content: bytes) -> bool:
        # Delta passes over a name that ends in a number like this.
        draft = self.path / f"{name}#{secrets.randbits(63)}"
        with self.explained(name):
            _make_folder(draft.parent)
            try:
                draft.write_bytes(content)
                _sync(draft)
                os.link(draft, self.path / name)
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
            _sync(draft.parent)
        return True

    def sync(self, folder: str, names: Iterable[str]) -> None:
        with self.explained(folder):
            for name in (*names, ""):
                with suppress(FileNotFoundError):
                    _sync(self.path / folder / name)

    def delete(self, name: str) -> None:
        with self.explained(name):
            (self.path / name).unlink(missing_ok=True)

    def names(self, folder: str = "") -> list[str]:
        with self.explained(folder):
            try:
                with os.scandir(self.path / folder) as entries:
                    return sorted(entry.name for entry in entries if entry.is_file())
            except (FileNotFoundError, NotADirectoryError):
                return []

    def check_writable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.uri}: a store is a folder, and this is a file")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise InputError(f"{self.uri}: the folder is not writable")


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    """A file's content, or the names in a folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and a store's parent need not be readable.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES) or not path.is_dir():
            raise


def one_line(text: str) -> str:
    """Delta spreads the causes of an error over lines, in colour."""
    return " ".join(re.sub(r"\x1b\[\d+m|↳", " ", text).split())[:400]
