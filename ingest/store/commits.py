"""Commits to one Delta table: fenced by claims, retried after a lost race, and never applied twice."""

import random
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from deltalake import CommitProperties, DeltaTable, Transaction
from deltalake.exceptions import CommitFailedError

from fabricmodel.errors import FabricscopeError, UnavailableError
from ingest.store.location import Folder, Location
from ingest.store.log_view import LogView

COMMIT_ATTEMPTS = 50
# How often Delta itself may move a commit past others that it does not conflict with. That costs no new plan.
_OVERTAKEN = 200
_TOKEN = "fabricscopeCommit"


class FencedError(FabricscopeError):
    """Another writer has claimed what this one was writing, so this one must start again from the store."""


class InDoubtError(UnavailableError):
    """The storage failed during a commit, and could not be asked whether the commit had arrived."""


@dataclass(frozen=True)
class Marks:
    """Named integers that are committed atomically with the rows, as Delta application transactions."""

    claims: Mapping[str, int] = field(default_factory=dict)
    """Must still have these values, or the commit is refused."""
    progress: Mapping[str, int] = field(default_factory=dict)

    def without_progress(self) -> "Marks":
        return Marks(self.claims)


Send = Callable[[CommitProperties], None]


class Committer:
    """Delta refuses a commit if another since its snapshot has set one of the same marks. So a commit that restates
    its claims cannot land once a claim has been raised, however late that happens.
    """

    def __init__(self, location: Location, name: str, create: Callable[[], DeltaTable]) -> None:
        self._location, self._name, self._create = location, name, create
        self._uri = f"{location.uri}/{name}"
        self.view = LogView(location, name)
        self._void: set[tuple[str, int]] = set()

    def run(self, attempt: Callable[[DeltaTable], None], claims: Mapping[str, int]) -> None:
        """Gives `attempt` the newest snapshot, again after each conflict."""
        if self._void & claims.items():
            raise FencedError(f"{self._uri}: an earlier commit is in doubt; claim again, and read the marks")
        for number in range(COMMIT_ATTEMPTS):
            try:
                with self.view.newest() as found:
                    delta = found or self._create()
                    # Delta only refuses a writer whose snapshot is stale, so a refreshed one has to look for itself.
                    if any(self.view.mark(delta, name) != value for name, value in claims.items()):
                        raise FencedError(f"{self._uri}: another worker has taken over")
                    return attempt(delta)
            except CommitFailedError:
                time.sleep(random.uniform(0, 0.02 * min(number + 1, 15)))
            except InDoubtError:
                self._void |= claims.items()
                raise
        raise UnavailableError(f"{self._uri}: other writers won the commit {COMMIT_ATTEMPTS} times running")

    def commit(self, delta: DeltaTable, marks: Mapping[str, int], send: Send) -> None:
        """Returns if the commit is in the log, even though Delta reported a failure.

        That happens when a checkpoint fails after the commit, and when S3's answer is lost: the repeated request then
        finds the version taken, by the commit itself.
        """
        token, base = uuid.uuid4().hex, delta.version()
        transactions = [Transaction(*mark) for mark in marks.items()]
        try:
            # A commit without marks would not conflict with itself, so Delta must not move it.
            send(CommitProperties({_TOKEN: token}, _OVERTAKEN if marks else 0, transactions or None))
        except self._location.failures as error:
            try:
                if self._arrived(token, base):
                    return
            except UnavailableError as unreadable:
                raise self._in_doubt(unreadable) from None
            if _lost_a_race(error):
                raise
            failure = self._location.explain(self._name, error)
            # A request that timed out may still be on its way.
            raise (failure if isinstance(self._location, Folder) else self._in_doubt(failure)) from None

    def _arrived(self, token: str, base: int) -> bool:
        actions: list[dict[str, Any]] | None
        version = base + 1
        while (actions := self.view.actions(version)) is not None:
            if any(action.get("commitInfo", {}).get(_TOKEN) == token for action in actions):
                return True
            version += 1
        if version == base + 1 and self.view.actions(base) is None:
            raise UnavailableError(f"{self._uri}: the log no longer has the version that this write started from")
        return False

    def _in_doubt(self, cause: FabricscopeError) -> InDoubtError:
        return InDoubtError(f"{cause}. The last write to {self._name} is stored either whole or not at all")


def _lost_a_race(error: Exception) -> bool:
    """Delta reports a storage that failed during the commit as the same kind of error."""
    return isinstance(error, CommitFailedError) and not any(
        words in str(error).lower() for words in ("log storage error", "object store", "objectstore", "os error")
    )
