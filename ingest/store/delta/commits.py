"""Commits to one Delta table: fenced by claims, retried after a lost race, and never applied twice.

They are written here, as `deltalake` works through all of a table's files for each. docs/store.md has the figures.
"""

import json
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from deltalake.exceptions import CommitFailedError

from fabricscope.ingest.store.backends.location import Folder, Location
from fabricscope.ingest.store.delta.checkpoints import Checkpoints
from fabricscope.ingest.store.delta.listing import TOKEN, Action, Listing, of_kind
from fabricscope.ingest.store.delta.log import Log
from fabricscope.ingest.store.delta.properties import unkept_features
from fabricscope.model.errors import FabricscopeError, UnavailableError
from fabricscope.model.units import MS

COMMIT_ATTEMPTS = 50
# How often a commit may be moved past others that it does not conflict with. That costs no new plan.
_OVERTAKEN = 200


class FencedError(FabricscopeError):
    """Another writer has claimed what this one was writing, so this one must start again from the store."""


class InDoubtError(UnavailableError):
    """The storage failed during a commit, and could not be asked whether the commit had arrived."""


@dataclass(frozen=True)
class WriterState:
    """Named integers that are committed atomically with the rows, as Delta application transactions."""

    claims: Mapping[str, int] = field(default_factory=dict)
    """Must still have these values, or the commit is refused."""
    progress: Mapping[str, int] = field(default_factory=dict)

    def without_progress(self) -> "WriterState":
        return WriterState(self.claims)


class Committer:
    """A commit is refused if another since its snapshot has set one of the same entries. So a commit that restates
    its claims cannot land once a claim has been raised, however late that happens.
    """

    def __init__(
        self, location: Location, name: str, log: Log, checkpoints: Checkpoints, definition: Callable[[], list[Action]]
    ) -> None:
        self._location, self._name, self._log, self._definition = location, name, log, definition
        self._uri, self._checkpoints = f"{location.uri}/{name}", checkpoints
        self._lock = threading.RLock()
        self._void: set[tuple[str, int]] = set()

    def created(self) -> Listing:
        """The newest snapshot, after making the table if there is none. Of several who try, the first defines it."""
        if (listing := self._log.newest()).version < 0:
            self._put(0, _encoded("CREATE TABLE", {"mode": "Ignore"}, uuid.uuid4().hex, self._definition()))
            listing = self._log.newest()
        return listing

    def check_features(self, listing: Listing) -> None:
        if features := unkept_features(listing):
            raise UnavailableError(
                f"{self._uri}: another program has turned on a feature of Delta Lake that fabricscope cannot write "
                f"({', '.join(features)}). Turn it off, or write to another store"
            )

    def run(self, attempt: Callable[[Listing], None], claims: Mapping[str, int]) -> None:
        """Gives `attempt` the newest snapshot, again after each conflict."""
        if self._void & claims.items():
            raise FencedError(f"{self._uri}: an earlier commit is in doubt; claim again, and read the state")
        for number in range(COMMIT_ATTEMPTS):
            try:
                with self._lock, self._location.explained(self._name):
                    self.check_features(listing := self.created())
                    # Only a writer whose snapshot is stale meets a conflict, so a refreshed one has to look for itself.
                    if any(listing.state.get(name) != value for name, value in claims.items()):
                        raise FencedError(f"{self._uri}: another worker has taken over")
                    return attempt(listing)
            except CommitFailedError:
                time.sleep(random.uniform(0, 0.02 * min(number + 1, 15)))
            except InDoubtError:
                self._void |= claims.items()
                raise
        raise UnavailableError(f"{self._uri}: other writers won the commit {COMMIT_ATTEMPTS} times running")

    def commit(self, base: Listing, changes: Sequence[Action], state: Mapping[str, int]) -> None:
        """Commits these actions as the first version that is free, unless one before it conflicts."""
        token, version = uuid.uuid4().hex, base.version + 1
        actions = [*changes, *({"txn": {"appId": name, "version": int(value)}} for name, value in state.items())]
        content = _encoded("WRITE", {"mode": "Append"}, token, actions)
        for _ in range(_OVERTAKEN):
            # A version that has been cleaned up looks free, but it always lies behind a checkpoint.
            winner = self._log.actions(version) if version <= self._log.checkpointed() else self._put(version, content)
            if winner is None:
                raise CommitFailedError("the log has been cleaned up since this snapshot")
            if _has_token(winner, token):
                self._confirm(base.version, version)
                return self._checkpoints.committed(self._name, version, base.count)
            if _conflict(actions, winner):
                raise CommitFailedError("another writer has changed the same entries or files")
            version += 1
        raise CommitFailedError("other writers keep coming first")

    def _put(self, version: int, content: bytes) -> list[Action]:
        """Returns the commit that has this version now. If S3's answer was lost, that can be ours after all."""
        failure: UnavailableError | None = None
        for pause_s in (0.1, 0.5, 0):
            try:
                if self._location.create(self._log.name(version), content):
                    return [json.loads(content.partition(b"\n")[0])]  # its commitInfo
            except UnavailableError as error:
                failure = UnavailableError(str(error).replace(self._log.name(version), self._name))
            with self._doubting():
                if (winner := self._log.actions(version)) is not None:
                    return winner
            if failure:
                break
            time.sleep(pause_s)  # S3 also refuses while another request for the name is under way
        failure = failure or UnavailableError(f"{self._uri}: version {version} is neither free nor readable")
        # A request that timed out may still be on its way.
        raise failure if isinstance(self._location, Folder) else self._in_doubt(failure)

    def _confirm(self, base: int, version: int) -> None:
        """A writer that froze just before its commit may have filled a gap that a clean-up left, where nobody looks."""
        with self._doubting():
            if self._log.checkpointed() > version and self._log.actions(base) is None:
                raise UnavailableError(f"{self._uri}: the log no longer has the version that this write started from")

    @contextmanager
    def _doubting(self) -> Iterator[None]:
        """Around what comes after a commit was sent."""
        try:
            yield
        except UnavailableError as error:
            raise self._in_doubt(error) from None

    def _in_doubt(self, cause: FabricscopeError) -> InDoubtError:
        return InDoubtError(f"{cause}. The last write to {self._name} is stored either whole or not at all")


def _encoded(operation: str, parameters: Mapping[str, str], token: str, actions: list[Action]) -> bytes:
    about = {"timestamp": time.time_ns() // MS, "operation": operation, "operationParameters": parameters}
    lines = [{"commitInfo": about | {"engineInfo": "fabricscope", TOKEN: token}}, *actions]
    return "\n".join(json.dumps(action, separators=(",", ":")) for action in lines).encode()


def _has_token(actions: list[Action], token: str) -> bool:
    return any(about.get(TOKEN) == token for about in of_kind(actions, "commitInfo"))


def _conflict(ours: list[Action], theirs: list[Action]) -> bool:
    def shared(kind: str, key: str) -> set[str]:
        return {one[key] for one in of_kind(ours, kind)} & {one[key] for one in of_kind(theirs, kind)}

    redefined = of_kind(theirs, "metaData") or of_kind(theirs, "protocol")
    return bool(redefined or shared("txn", "appId") or shared("remove", "path"))
