"""Why a job stopped, by its logs. The rank that raised the alarm is usually a victim, so it is cleared first."""

from collections import Counter, defaultdict
from typing import NamedTuple

from fabricscope.analytics.state.jobs.blame import Blame, Stuck, blame, mismatch
from fabricscope.analytics.state.logs import positions
from fabricscope.analytics.state.logs.event import Event
from fabricscope.analytics.state.logs.job_logs import JobLog
from fabricscope.analytics.state.logs.members import MOST_RANKS, Members
from fabricscope.model.incident import Severity
from fabricscope.model.units import SECOND

_UNANSWERED, _FLUSHED = (12, 13), 5
# NCCL's default retries take about this long to run out.
_RETRIES_NS = 30 * SECOND
_ABORTED, _KILLED, _ENDED_BY_LAUNCHER = 134, 137, (0, 130, 143)
_APART_NS = 5 * SECOND
_VICTIMS = ("timeout", "peer_lost", "completion_error", "no_route")


class Failure(NamedTuple):
    blame: Blame
    members: Members
    everyone: set[int]
    waiting: set[int]
    since_ns: int
    until_ns: int
    """When it was last known to wait."""
    severity: Severity = "page"
    missing: tuple[str, ...] = ()
    waited_ns: int = 0
    """As far as a log measured it."""
    ends: frozenset[str] = frozenset()
    """Of the connections that failed."""
    reporters: int = 0
    """The processes that reported those."""


def failure_of(log: JobLog, last: bool) -> Failure | None:
    """`last` if no more will be logged."""
    return _Judge(log).failure(last)


class _Judge:
    def __init__(self, log: JobLog) -> None:
        self._log, self._members = log, log.members()
        self._of = defaultdict[str, list[Event]](list)
        self._waiting, self._heard, self._crashes = set[int](), set[int](), dict[int, Event]()
        for event in log.failures.values():
            self._of[event.kind].append(event)
            if (rank := self._members.rank_of(event)) is None or rank >= MOST_RANKS:
                continue
            self._heard.add(rank)
            if event.kind in _VICTIMS:
                self._waiting.add(rank)
            elif event.kind == "crash" and rank not in self._waiting:
                self._crashes.setdefault(rank, event)
        self._waiting -= self._crashes.keys()
        self._everyone = set(range(self._members.size or max([log.highest_rank, *self._heard]) + 1))
        self._retries = [one for one in self._of["completion_error"] if one.code in _UNANSWERED and one.peer]
        self._retries += self._of["no_route"]
        self._exits = [one for one in self._of["exit"] if one.code not in _ENDED_BY_LAUNCHER]
        self._calls = list(positions.compared_calls(log, self._members))

    def failure(self, last: bool) -> Failure | None:
        stuck, differs = positions.by_watchdog(self._log, self._members), self._differing_calls()
        if not (differs or self._is_alarmed() or (last and self._crashes)):
            return self._by_counts(last)
        self._waiting.update(rank for one in stuck for rank in one.calls if rank not in self._crashes)
        found = blame(stuck, self._waiting)
        certain = differs or (found if found.reason == "mismatch" else None) or self._wrong_size()
        found = certain or self._crashed() or self._unreachable() or self._unresponsive() or self._awaited(found)
        found = found if found.at else found._replace(at=next(iter(stuck), None))
        return self._told(found, *self._span())

    def _is_alarmed(self) -> bool:
        """NCCL also warns of closed connections when a job ends well, and a program may survive an exception."""
        kinds = ("timeout", "progress", "watchdog_stuck", "size_mismatch", "unresponsive", "no_route")
        errors = [one for one in self._of["completion_error"] if one.code != _FLUSHED]
        lost = [one for one in self._of["peer_lost"] if one.source != "nccl"]
        return bool(self._exits or errors or lost) or any(self._of[kind] for kind in kinds)

    def _differing_calls(self) -> Blame | None:
        return next(filter(None, map(mismatch, self._calls)), None)

    def _wrong_size(self) -> Blame | None:
        """Gloo aborts the rank that was sent more than it expected. In its ring, the next rank sends to it."""
        if not self._of["size_mismatch"]:
            return None
        ranks = {self._members.rank_of(one) for one in self._of["size_mismatch"]}
        ranks |= {one.rank for one in self._exits if one.code == _ABORTED}
        aborted = {rank for rank in ranks if rank is not None}
        senders = {(rank + 1) % max(len(self._everyone), rank + 1) for rank in aborted}
        return Blame("mismatch", aborted | senders, detail="gloo received more data than it expected")

    def _crashed(self) -> Blame | None:
        timed_out_ns = min((one.ts_ns for one in self._of["timeout"]), default=None)
        exits = [one for one in self._exits if one.rank is not None and one.rank not in self._waiting]
        # After a timeout the launcher kills whoever is left, and the watchdog itself aborts its process.
        exits = [one for one in exits if timed_out_ns is None or one.ts_ns < timed_out_ns - _APART_NS]
        exits = [one for one in exits if one.code != _ABORTED or self._waiting]
        if crashes := self._crashes:
            # Once a rank has been killed, the others may raise anything while they are being stopped.
            own = [*crashes.values(), *(one for one in self._exits if one.rank in crashes)]
            exits = [one for one in exits if one.code == _KILLED and one.ts_ns + SECOND <= min(o.ts_ns for o in own)]
            if not exits:
                usual = Counter(one.message for one in crashes.values()).most_common(1)[0][0]
                return Blame("crashed", set(crashes), detail=usual or "an exception")
        if not exits:
            return None
        first = min(exits, key=lambda one: one.ts_ns)
        ranks = {
            one.rank for one in exits if one.rank is not None and (one.ts_ns, one.code) == (first.ts_ns, first.code)
        }
        return Blame("crashed", ranks, detail=f"exit status {first.code}")

    def _pairs(self) -> list[tuple[str | None, str]]:
        return [(one.device, self._log.addresses.get(str(one.peer), str(one.peer))) for one in self._retries]

    def _unreachable(self) -> Blame | None:
        if not (pairs := self._pairs()):
            return None
        # An exception repeats NCCL's line without its host.
        host = positions.common_end([pair for pair in pairs if pair[0]] or pairs)
        return Blame("unreachable", self._members.on(host) if host else frozenset(), device=host)

    def _unresponsive(self) -> Blame | None:
        lost, stuck = self._of["unresponsive"], self._of["watchdog_stuck"]
        ranks = {rank for one in lost or stuck if (rank := self._members.rank_of(one)) is not None} - self._waiting
        hosts = {self._log.addresses.get(one.device, one.device) for one in lost if one.device}
        if lost:
            device = hosts.pop() if len(hosts) == 1 else None
            return Blame("unresponsive", ranks, detail="stopped answering", device=device)
        if ranks and (2 * len(ranks) <= len(self._everyone) or self._members.size is None):
            return Blame("unresponsive", ranks, detail="blocked in a CUDA or NCCL call")
        return None

    def _awaited(self, found: Blame) -> Blame:
        if (
            found.reason == "absent"
            and found.at
            and len(found.at.calls) == len(self._waiting) == 1 < len(found.ranks) - 1
        ):
            return Blame("alone", self._waiting, found.at)
        if found.ranks and found.reason != "ahead":
            return found
        behind = [*self._behind_in_calls(), *self._behind_in_ras()]
        if (counted := blame(behind, self._waiting)).ranks:
            return counted
        if closed := self._closed_by():
            return closed
        quiet = self._everyone - self._waiting
        if not quiet or 2 * len(quiet) > len(self._everyone) or self._log.abridged:
            return found if found.ranks or (not quiet and len(self._waiting) > 1) else Blame("unknown", at=found.at)
        # A launcher kills a host's other ranks once one has failed, often before they have said anything.
        hosts = self._members.hosts
        spoke = {hosts.get(rank) for rank in self._waiting}
        quiet = {rank for rank in quiet if hosts.get(rank) not in spoke} or quiet
        answered = {self._members.rank_of(one) for one in self._of["progress"]}
        return Blame("absent" if quiet <= answered else "silent", quiet, found.at)

    def _closed_by(self) -> Blame | None:
        """The host whose connections closed on several others."""
        names = self._log.addresses
        pairs = {(one.device, names.get(one.peer, one.peer)) for one in self._of["peer_lost"] if one.peer}
        host = positions.common_end(pairs) if len({device for device, _ in pairs}) > 1 else None
        if host is None or any(device == host for device, _ in pairs):
            return None
        ranks = self._members.on(host) - self._waiting
        return Blame("unresponsive", ranks, detail="closed its connections, as when a process dies", device=host)

    def _behind_in_calls(self) -> list[Stuck]:
        """Of each communicator, the first call that a rank has not made."""
        return list({one.group: one for one in reversed(self._calls) if one.absent}.values())

    def _behind_in_ras(self) -> list[Stuck]:
        return positions.by_ras(self._log.reports[-1], self._members) if self._log.reports else []

    def _by_counts(self, last: bool) -> Failure | None:
        """Ranks of a running job are out of step too, so without an alarm only a standstill shows a hang."""
        reports, self._waiting = list(self._log.reports), set()
        if reports and (slowest := positions.furthest_behind(reports[-1])):
            behind, hosts = self._behind_in_ras(), {one.device for one in slowest}
            # The ranks of a smaller communicator may be known only by their host.
            found = blame(behind) if behind else Blame("absent", device=hosts.pop() if len(hosts) == 1 else None)
            same = next(at for at in range(len(reports)) if all(one.is_like(reports[-1]) for one in reports[at:]))
            span = reports[same].ts_ns, reports[-1].ts_ns
            self._waiting.update(*(one.calls for one in behind))
            if span[1] - span[0] >= _APART_NS:
                return self._told(found, *span)
            doubt = "A second RAS report. If its counts have moved, the job is running and this means nothing."
            return self._told(found, *span, "info", doubt) if last and not same else None
        found = blame(behind := self._behind_in_calls())
        self._waiting.update(*(one.calls for one in behind))
        if last and found.ranks and len(found.ranks) <= len(self._waiting):
            doubt = "A timeout. If the job was still running when its log was copied, this means nothing."
            return self._told(found, self._log.heard_ns, self._log.heard_ns, "warn", doubt)
        return None

    def _span(self) -> tuple[int, int]:
        waits = [one for one in (*self._of["timeout"], *self._of["watchdog_stuck"]) if one.duration_ns]
        starts = [one.ts_ns - (one.duration_ns or 0) for one in waits]
        starts += [one.ts_ns - _RETRIES_NS for one in self._retries]
        first_ns = min((one.ts_ns for one in self._log.failures.values()), default=self._log.heard_ns)
        return max(0, min([first_ns, *starts])), min((one.ts_ns for one in waits or self._retries), default=first_ns)

    def _told(self, found: Blame, since_ns: int, until_ns: int, severity: Severity = "page", *doubts: str) -> Failure:
        members, pairs = self._members, self._pairs()
        lacking = {
            "The ranks' hosts: run with NCCL_DEBUG=INFO, or give a placement.": not members.hosts and not found.device,
            "The host of that address: with NCCL_DEBUG=INFO, each host logs its own.": bool(found.device)
            and found.device not in self._log.hosts() - {one.device for one in self._of["unresponsive"]},
            "NCCL's Init lines. Ranks were numbered by host and GPU, as launchers do.": members.guessed,
            "The job's size, so ranks above the highest that reported may be silent too.": members.size is None
            and found.reason in ("silent", "all_entered"),
            "The lines that Ray left out as repeats: set RAY_DEDUP_LOGS=0.": self._log.abridged and not found.ranks,
            "Flight Recorder dumps, which show each rank's last collectives and their sizes.": found.reason
            in ("silent", "unknown", "all_entered", "ahead")
            or (found.reason == "mismatch" and bool(found.detail)),
        }
        missing = (*doubts, *(text for text, holds in lacking.items() if holds))
        ends = frozenset(end for pair in pairs for end in pair if end)
        waited_ns = until_ns - since_ns if self._of["timeout"] or not self._retries else 0
        reporters = len({one.process for one in self._retries})
        return Failure(
            found,
            members,
            self._everyone,
            self._waiting,
            since_ns,
            until_ns,
            severity,
            missing,
            waited_ns,
            ends,
            reporters,
        )
