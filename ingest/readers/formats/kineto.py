"""PyTorch profiler traces: each rank's NCCL kernels or gloo calls, matched across ranks."""

import re
import statistics
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from fabricscope.ingest.readers.formats import tensors
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.validation.cells import EARLIEST_DATE_NS
from fabricscope.ingest.validation.rows import op_name
from fabricscope.model.errors import InputError
from fabricscope.model.tables import COLLECTIVES, SYNCHRONISING_OPS
from fabricscope.model.units import MS

_KERNEL = re.compile(r"(?i)(?:void )?[nr]ccl\w*?Kernel_?([a-z]*)")
_RANK_IN_NAME = re.compile(r"(?i)(?:rank|worker)[-_ ]?(\d{1,7})(?!\d)")

Event = dict[str, Any]


@dataclass
class Kernel:
    reading: InputReading
    rank: int
    communicator: str | None
    op: str
    start_ns: int
    duration_ns: int
    bytes: int | None
    n_ranks: int | None
    step: int | None
    host: str | None
    seq: int | None
    on_cpu: bool

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns


class _Spans:
    """Events that do not overlap, by time."""

    def __init__(self, events: list[Event]) -> None:
        self._events = sorted(events, key=lambda event: _ns(event["ts"]))
        self._starts = [_ns(event["ts"]) for event in self._events]

    def around(self, ns: int) -> Event | None:
        at = bisect_right(self._starts, ns) - 1
        return self._events[at] if at >= 0 and ns <= self._starts[at] + _ns(self._events[at].get("dur", 0)) else None


def recognises(record: dict[str, Any]) -> bool:
    return isinstance(record.get("traceEvents"), list)


def read(trace: dict[str, Any], reading: InputReading) -> None:
    info, base_ns = trace.get("distributedInfo") or {}, int(trace.get("baseTimeNanoseconds") or 0)
    kernels, launches, calls, steps = _sort_events(trace["traceEvents"])
    if not kernels:
        reading.note(
            "It has no NCCL kernels or gloo calls. Profile with ProfilerActivity.CUDA; some MoE jobs use neither."
        )
        return
    job, rank = reading.session.collector(Jobs).job(reading, int(info.get("world_size") or 0)), _rank(info, reading)
    host = trace.get("host_name") if isinstance(trace.get("host_name"), str) else None
    for event in kernels:
        with reading.rejecting(event):
            args, start_ns = event.get("args") or {}, _ns(event["ts"])
            launch = launches.get(args.get("correlation"))
            call = launch and launch.get("tid") in calls and calls[launch.get("tid")].around(_ns(launch["ts"]))
            step = steps.around(_ns(launch["ts"]) if launch else start_ns)
            on_cpu = event["name"].startswith("gloo:")
            op, size = _describe(event, event if on_cpu else call or None)
            job.append(
                Kernel(
                    *(reading, rank, str(args["Process Group Name"]) if "Process Group Name" in args else None, op),
                    start_ns=start_ns + (base_ns if start_ns < EARLIEST_DATE_NS else 0),
                    duration_ns=_ns(event["dur"]),
                    bytes=size,
                    n_ranks=int(args["Group size"]) if "Group size" in args else None,
                    step=int(step["name"].partition("#")[2]) if step else None,
                    host=host,
                    seq=int(args["Seq"]) if "Seq" in args else None,
                    on_cpu=on_cpu,
                )
            )


def _sort_events(events: list[Any]) -> tuple[list[Event], dict[Any, Event], dict[Any, _Spans], _Spans]:
    """A collective appears up to three times. Only the kernel is counted; the annotation names it."""
    kernels, launches, calls, steps, gloo = [], {}, defaultdict(list), [], []
    for event in events:
        if not isinstance(event, dict) or event.get("ph") != "X":
            continue
        category, name = str(event.get("cat")).lower(), str(event.get("name"))
        if category == "kernel":
            if _KERNEL.match(name):
                kernels.append(event)
        elif category in ("cuda_runtime", "cuda_driver", "runtime"):
            launches[(event.get("args") or {}).get("correlation")] = event
        elif category != "gpu_user_annotation" and name.startswith("nccl:"):
            calls[event.get("tid")].append(event)
        elif category != "gpu_user_annotation" and name.startswith("gloo:"):
            gloo.append(event)
        elif category != "gpu_user_annotation" and name.startswith("ProfilerStep#"):
            steps.append(event)
    launches.pop(None, None)
    # Beside NCCL, gloo carries only the odd barrier.
    return kernels or gloo, launches, {thread: _Spans(found) for thread, found in calls.items()}, _Spans(steps)


def _describe(kernel: Event, call: Event | None) -> tuple[str, int | None]:
    """Operation and size. The kernel's own name is the last resort: some builds call every kernel SendRecv."""
    args = kernel.get("args") or {}
    if "Collective name" in args:
        elements = max(int(args.get("In msg nelems", 0)), int(args.get("Out msg nelems", 0)))
        size = tensors.element_bytes(args.get("dtype"))
        return op_name(args["Collective name"]), elements * size if size and "In msg nelems" in args else None
    if call is None:
        return op_name(_KERNEL.findall(kernel["name"])[0] or "generic"), None
    op, shapes = op_name(call["name"]), call.get("args") or {}
    # An all-gather's input is one rank's share, and these traces do not say of how many.
    return op, None if op == "all_gather" else tensors.total_bytes(shapes.get("Input Dims"), shapes.get("Input type"))


def _rank(info: dict[str, Any], reading: InputReading) -> int:
    named = _RANK_IN_NAME.search(reading.path.name if reading.path else "")
    if info.get("rank") is None and named is None:
        raise InputError("the trace does not say which rank it is from; put that in its name, as in rank3.json")
    return int(named[1]) if named and info.get("rank") is None else int(info["rank"])


def _ns(microseconds: int | str) -> int:
    """Without floats, which at epoch scale have steps of 256 ns."""
    return microseconds * 1000 if type(microseconds) is int else int(Decimal(microseconds).scaleb(3).quantize(1))


class Jobs:
    def __init__(self) -> None:
        self._kernels: dict[str, list[Kernel]] = defaultdict(list)
        self._world: dict[str, int] = defaultdict(int)

    def job(self, reading: InputReading, world_size: int) -> list[Kernel]:
        name = reading.job()
        self._world[name] = max(self._world[name], world_size)
        return self._kernels[name]

    def finish(self) -> None:
        for job, kernels in self._kernels.items():
            if kernels:
                _store(job, kernels, self._world[job])
        self._kernels.clear()


def _store(job: str, kernels: list[Kernel], world: int) -> None:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel.communicator, kernel.op].append(kernel)
    seen, alone = len({kernel.rank for kernel in kernels}), 0
    for (communicator, op), group in groups.items():
        for seq, instance in _instances(op, group).items():
            alone += len(instance) == 1 and seen > 1
            for k in instance:
                n_ranks = k.n_ranks or (world if world and (seen < world or len(instance) == world) else None)
                k.reading.row(
                    COLLECTIVES,
                    job=job,
                    communicator=communicator,
                    op=op,
                    seq=seq,
                    rank=k.rank,
                    start_ns=k.start_ns,
                    duration_ns=k.duration_ns,
                    bytes=k.bytes,
                    n_ranks=n_ranks,
                    step=k.step,
                    host=k.host,
                )
    for reading in {kernel.reading for kernel in kernels}:
        reading.flush()
    notes = kernels[0].reading.session.notes
    if seen < world:
        notes.append(
            f"Job {job}: the traces cover {seen} of {world} ranks, too few to name a straggler of the whole job."
        )
    if alone:
        notes.append(f"Job {job}: {alone} of {len(kernels)} kernels have no counterpart in another rank's trace.")


def _instances(op: str, kernels: list[Kernel]) -> dict[int, list[Kernel]]:
    """The kernels of each instance. Order alone misleads in sampled traces, and time alone when clocks are apart."""
    by_seq, by_rank = defaultdict(list), defaultdict(list)
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        by_seq[kernel.seq].append(kernel)
        by_rank[kernel.rank].append(kernel)
    if None not in by_seq and len({(kernel.seq, kernel.rank) for kernel in kernels}) == len(kernels):
        return {seq or 0: instance for seq, instance in by_seq.items()}
    if len({len(own) for own in by_rank.values()}) == 1:
        in_order = [list(instance) for instance in zip(*by_rank.values(), strict=True)]
        same_steps = all(len({kernel.step for kernel in instance}) == 1 for instance in in_order)
        # On a CPU, a rank ends when its thread is next scheduled.
        if same_steps and (op not in SYNCHRONISING_OPS or kernels[0].on_cpu or _end_together(in_order)):
            return dict(enumerate(in_order))
    instances: list[list[Kernel]] = []
    ranks: set[int] = set()
    for kernel in sorted(kernels, key=lambda kernel: kernel.end_ns):
        if not instances or kernel.rank in ranks or kernel.end_ns - instances[-1][0].end_ns > _slack(instances[-1][:1]):
            instances.append([])
            ranks = set()
        instances[-1].append(kernel)
        ranks.add(kernel.rank)
    return dict(enumerate(instances))


def _slack(instance: list[Kernel]) -> int:
    return max(MS, min(kernel.duration_ns for kernel in instance) // 10)


def _end_together(instances: list[list[Kernel]]) -> bool:
    """Allows each rank one constant offset, its clock's, once there are enough instances to tell it."""
    for position in range(1, len(instances[0])):
        gaps = [instance[position].end_ns - instance[0].end_ns for instance in instances]
        offset = statistics.median(gaps) if len(gaps) > 2 else 0
        apart = sum(abs(gap - offset) > _slack(instance) for gap, instance in zip(gaps, instances, strict=True))
        if apart > len(gaps) // 10:
            return False
    return True
