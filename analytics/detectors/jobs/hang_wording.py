"""Says why a job hangs, and what to do, in words for whoever runs it."""

from collections.abc import Set
from itertools import groupby
from typing import NamedTuple

from fabricscope.analytics.state.jobs.blame import Blame, Call, Stuck
from fabricscope.model.incident import Layer
from fabricscope.model.text import plural
from fabricscope.model.units import SECOND, format_duration

_RUNS_SHOWN = 6
_EXITS = {"exit status 137": "SIGKILL, as from the out-of-memory killer", "exit status 139": "a segmentation fault"}


class Wording(NamedTuple):
    summary: str
    action: str
    layer: Layer
    in_transfers: bool | None
    """Whether the fabric can be the cause: None if it may have cut those ranks off."""


class Facts(NamedTuple):
    job: str
    host: str | None
    """Of the ranks that are blamed, if they share one."""
    whole_host: bool
    """They are all of its ranks, and there are several."""
    size: int
    waiting: int
    waited_ns: int


def wording(blame: Blame, facts: Facts) -> Wording:
    who = ranks_text(blame.ranks) + (f" on {facts.host}" if facts.host else "") if blame.ranks else facts.host
    who = f"a rank on {who}" if who and not blame.ranks and blame.reason == "absent" else who
    told = _of_program(blame, who or "a rank") or _of_ranks(blame, facts, who or "a rank") or _of_nobody(blame, facts)
    died = blame.reason in ("crashed", "unreachable") or (blame.reason == "unknown" and not facts.waiting)
    return told._replace(summary=f"Job {facts.job} {'stopped' if died else 'hung'}: {told.summary}")


def _of_program(blame: Blame, who: str) -> Wording | None:
    """The ranks disagree about what to call."""
    match blame.reason:
        case "mismatch":
            cause = _difference(blame, who)
            action = (
                "Make every rank call the same collectives, in the same order and with the same sizes. "
                "Look for a branch or a shape that depends on the data."
            )
        case "alone":
            cause = f"{who} called {collective(blame.at)}, and no other rank did."
            action = f"Look for a collective in code that only {who} runs."
        case "cycle":
            cause = f"{who if blame.ranks else 'its ranks'} called process groups in another order than the rest."
            action = "Make all ranks call the collectives of different groups in one order."
        case _:
            return None
    return Wording(cause, action, "application", False)


def _of_ranks(blame: Blame, facts: Facts, who: str) -> Wording | None:
    what, host = collective(blame.at), facts.host or ("its host" if len(blame.ranks) < 2 else "their hosts")
    look = f"Read the kernel log of {host} for an Xid or an out-of-memory kill"
    stack = f"Take a stack trace of {who} (py-spy dump), or read the end of the log"
    others = facts.waiting - len(blame.ranks) * (blame.reason == "unfinished")
    waited = f" {plural(others, 'other rank')} waited{_time(facts, 'for')}." if others > 0 else ""
    match blame.reason:
        case "absent":
            action = f"{stack}: look for a blocked data loader, a checkpoint, a crash or a stuck GPU."
            return Wording(f"{who} never reached {what}.{waited}", action, "compute", False)
        case "unfinished":
            cause = f"{who} never finished {what}, which the rest of the group completed.{waited}"
            return Wording(cause, f"That points to a stuck GPU. {look}; then check the links.", "compute", None)
        case "ahead":
            cause = f"{who} went past {what}, which the rest of the group never finished."
            action = f"Compare the calls of {who} with those of the others; then look for lost packets."
            return Wording(cause, action, "unknown", None)
        case "silent" if facts.whole_host:
            cause = f"all ranks on {host} ({ranks_text(blame.ranks).partition(' ')[2]}) fell silent."
            return Wording(cause + waited, f"Check that {host} is up and reachable. {look}.", "host", None)
        case "silent":
            cause = f"{who} fell silent, and alone reported no timeout.{waited}"
            return Wording(cause, f"{stack}. {look}.", "compute", None)
        case "unresponsive":
            return Wording(f"{who} {blame.detail}.{waited}", f"See what still runs on {host}. {look}.", "host", None)
        case "crashed":
            return _crash(blame, facts, who, look)
    return None


def _of_nobody(blame: Blame, facts: Facts) -> Wording:
    """No rank is at fault, so the network may be."""
    what = collective(blame.at)
    if blame.reason == "unreachable" and facts.host:
        cause = f"packets to and from {facts.host} went unanswered, until NCCL's retries ran out."
        action = f"Check that {facts.host} is up, then its NIC, cable and switch port. Its peers are victims."
        return Wording(cause, action, "fabric", True)
    if blame.reason == "unreachable":
        cause = "packets between its hosts went unanswered until NCCL's retries ran out, with no one host in common."
        return Wording(cause, "Look at the links and switches between those hosts.", "fabric", True)
    if blame.reason == "all_entered":
        cause = f"every rank of the group entered {what}, and none had finished it{_time(facts, 'after')}."
        action = "No rank is missing, so look for lost packets or a dead path, then for a GPU that has failed."
        return Wording(cause, action, "unknown", True)
    cause = (
        f"{plural(facts.waiting, 'rank')} waited{_time(facts, 'for')} in {what}" if facts.waiting else "a rank failed"
    )
    action = "Collect every rank's log and Flight Recorder dump, and the hosts' kernel logs."
    return Wording(f"{cause}, and the data does not show why.", action, "unknown", True)


def _crash(blame: Blame, facts: Facts, who: str, look: str) -> Wording:
    how, of_gpu = _EXITS.get(blame.detail, blame.detail), " error: " in blame.detail
    everywhere = len(blame.ranks) == facts.size > 1
    took = " That stopped the other ranks." if facts.size > len(blame.ranks) else ""
    cause = f"{'every rank' if everywhere else who} crashed with {how}.{took}"
    if blame.detail.startswith("exit status") and blame.detail != "exit status 1":
        return Wording(cause, f"{look}.", "host" if "SIGKILL" in how else "unknown", False)
    if of_gpu and not everywhere:
        return Wording(cause, f"{look}. If it has none, the fault is in the program's kernels.", "compute", False)
    return Wording(cause, f"Read the traceback of {'any rank' if everywhere else who}.", "application", False)


def _time(facts: Facts, word: str) -> str:
    return f" {word} {format_duration(facts.waited_ns)}" if facts.waited_ns >= SECOND else ""


def ranks_text(ranks: Set[int]) -> str:
    """`rank 3`, or `ranks 0, 4-7`."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda one: one[1] - one[0])]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_RUNS_SHOWN]]
    more = sum(map(len, runs[_RUNS_SHOWN:]))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(shown)}{f' and {more:,} more' if more else ''}"


def collective(stuck: Stuck | None) -> str:
    if stuck is None:
        return "a collective"
    op = stuck.op or "collective"
    return f"a {op}" if stuck.seq is None else f"{op} #{stuck.seq:,}{_group(stuck)}"


def _group(stuck: Stuck) -> str:
    """NCCL's own names for communicators tell a person nothing."""
    name = stuck.group
    return "" if name in (None, "0") or str(name).startswith("0x") or "#" in str(name) else f" of process group {name}"


def _difference(blame: Blame, who: str) -> str:
    if blame.at is None or blame.detail:
        which = f"one of {who}" if len(blame.ranks) > 1 else who
        return f"{which} passed another size to a collective than the others: {blame.detail}."
    sides: dict[Call, set[int]] = {}
    same_op = len({call.op for call in blame.at.calls.values() if call.op}) == 1
    for rank, call in blame.at.calls.items():
        if call.op and (call.size is not None or not same_op):
            sides.setdefault(call if same_op else Call(call.op), set()).add(rank)
    usual, odd, *_ = sorted(sides, key=lambda call: -len(sides[call]))
    place = f"collective #{blame.at.seq:,}{_group(blame.at)}" if blame.at.seq is not None else "one collective"
    first, second = who if blame.ranks else ranks_text(sides[odd]), ranks_text(sides[usual])
    if same_op:
        sizes = [plural(call.size or 0, call.unit) for call in (odd, usual)]
        return f"{first} passed {sizes[0]} to {collective(blame.at)}, where {second} passed {sizes[1]}."
    return f"{first} called {odd.op} as {place}, where {second} called {usual.op}."
