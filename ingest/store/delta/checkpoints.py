"""When and where a table's checkpoint is written, and its log cleaned up."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError

from fabricscope.ingest.store.backends.location import Location
from fabricscope.model.errors import UnavailableError

CHECKPOINT_COMMITS = 20
# A checkpoint lists every file. To bound its cost a commit, they come half as often from here, and at each doubling.
_MANY_FILES = 8192


class Checkpoints:
    def __init__(self, location: Location) -> None:
        self._location, self._lock = location, threading.Lock()
        self._thread: ThreadPoolExecutor | None = None
        self._last: dict[str, Future[None]] = {}

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Meanwhile no commit waits for its checkpoint. Leaving waits for those that are under way."""
        with ThreadPoolExecutor(1, "checkpoints") as self._thread:
            try:
                yield
            finally:
                with self._lock:
                    self._thread = None

    def committed(self, name: str, version: int, files: int) -> None:
        """It goes by the version, so that of several writers only one does the work."""
        if (version + 1) % (CHECKPOINT_COMMITS << (files // _MANY_FILES).bit_length()):
            return
        with self._lock:
            if self._thread:
                if waiting := self._last.get(name):
                    waiting.cancel()
                self._last[name] = self._thread.submit(self._write, name)
                return
        self._write(name)

    def _write(self, name: str) -> None:
        # The commit stands whatever happens here, and the next checkpoint makes up for this one.
        with suppress(UnavailableError, CommitFailedError), self._location.explained(name):
            delta = DeltaTable(f"{self._location.uri}/{name}", storage_options=self._location.delta_options)
            delta.create_checkpoint()
            self._location.sync(f"{name}/_delta_log", [f"{delta.version():020}.checkpoint.parquet", "_last_checkpoint"])
            delta.cleanup_metadata()
