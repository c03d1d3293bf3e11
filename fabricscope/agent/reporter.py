"""The agent's own thread, which turns the training threads' notes into rows."""

import atexit
import json
import logging
import os
import threading
import time
from functools import lru_cache

from fabricscope.agent.calls import Call, Step
from fabricscope.agent.hooks import MOST_CALLS, Hooks
from fabricscope.agent.outbox import Outbox
from fabricscope.agent.settings import Settings
from fabricscope.agent.sinks import FileSink, KafkaSink
from fabricscope.agent.timing import Timing

_TICK_S = 0.5
# Where a collective's end shows only by asking, and its tensors are kept until then.
_ASKING_TICK_S = 0.05
# A job that is cancelled is nearly always inside some collective, and must not seem to hang in it.
_WAITING_AFTER_NS = 10**9
_LOSSES_EVERY_NS = 10 * 10**9
_EXIT_S = 2.0
# Ranks are compared by how long they were in these, which a rough end would spoil.
_COMPARED = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")

_quoted = lru_cache(maxsize=4096)(json.dumps)

log = logging.getLogger("fabricscope.agent")


class Reporter:
    def __init__(self, settings: Settings) -> None:
        os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")
        self._settings, self._timing, self._pid = settings, Timing(), os.getpid()
        self.hooks = Hooks(self._give_up)
        self._outbox: Outbox | None = None
        self._row_start = ""
        self._who: dict[str, object] = {}
        self._placement: dict[str, object] = {}
        self._open: list[Call] = []
        self._step_before = -2, 0
        """Its number and end."""
        self._beats = self._beat_ns = self._untimed = self._told = self._told_ns = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fabricscope-agent", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def dropped(self) -> int:
        return self.hooks.dropped + self._untimed + (self._outbox.dropped if self._outbox else 0)

    def close(self) -> None:
        """Gives the last rows a moment to leave."""
        if os.getpid() != self._pid or self._stop.is_set():
            return
        deadline, self.hooks.on = time.monotonic() + _EXIT_S, False
        self._stop.set()
        self.hooks.tap.close()
        self._thread.join(_EXIT_S)
        unsent = self._outbox.close(deadline - time.monotonic()) if self._outbox else 0
        if lost := self.dropped + unsent:
            log.warning("fabricscope: rows that the agent of rank %s dropped: %d", self._who.get("rank"), lost)

    def _give_up(self, error: Exception) -> None:
        if self.hooks.on:
            self.hooks.on = False
            log.warning("fabricscope: the agent has stopped, and the job goes on: %r", error)

    def _run(self) -> None:
        try:
            while not self._stop.wait(_ASKING_TICK_S if self.hooks.held_bytes else _TICK_S) and self.hooks.on:
                self._tick()
            if self._stop.is_set():
                self._told_ns = 0
                self._tick()
                if self._outbox:
                    self._outbox.add([json.dumps(self._placement | {"end_ns": time.time_ns()})])
        except Exception as error:  # noqa: BLE001 - the job matters more than its telemetry
            self._give_up(error)
        self._open.clear()
        self.hooks.calls.clear()

    def _tick(self) -> None:
        if not (outbox := self._outbox or self._join()):
            return
        # Steps first, so that all which ended within them is seen to have ended.
        steps, ended = self.hooks.steps, list[tuple[Step, int]]()
        while steps and (end_ns := self._timing.end_of(steps[0])):
            ended.append((steps.popleft(), end_ns))
        now_ns = time.time_ns()
        rows = self._collectives(now_ns)
        rows += filter(None, [self._compute(step, end_ns) for step, end_ns in ended])
        if now_ns - self._beat_ns >= _WAITING_AFTER_NS and any(call.announced for call in self._open):
            self._beats, self._beat_ns = self._beats + 1, now_ns
            rows.append(f'{self._row_start}"op":"waiting","seq":{self._beats},"start_ns":{now_ns},"duration_ns":0}}')
        if now_ns - self._told_ns >= _LOSSES_EVERY_NS and (dropped := self.dropped) > self._told:
            self._told, self._told_ns = dropped, now_ns
            event = {"table": "events", "ts_ns": now_ns, "source": "agent", "kind": "dropped", "code": dropped}
            rows.append(json.dumps(event | self._who | {"device": self._settings.host}))
        outbox.add(rows)

    def _join(self) -> Outbox | None:
        if not (member := self.hooks.member):
            return None
        settings, (job, attempt) = self._settings, member.names(self._settings.job)
        self.hooks.member = member._replace(store=None)
        self._who = {"job": job, "rank": member.rank}
        shared = {"table": "collectives", **self._who, "attempt": attempt, "host": settings.host}
        self._row_start = json.dumps(shared, separators=(",", ":"))[:-1] + ","
        self._placement = {"table": "placement", **self._who, "start_ns": member.since_ns, "host": settings.host}
        to_file = FileSink(settings.out, job, attempt, member.rank)
        self._outbox = Outbox(KafkaSink(settings, job, self.close) if settings.kafka else to_file)
        self._outbox.add([json.dumps(self._placement)])
        return self._outbox

    def _collectives(self, now_ns: int) -> list[str]:
        new, rows = self.hooks.calls, []
        calls = self._open + [new.popleft() for _ in range(min(len(new), MOST_CALLS - len(self._open)))]
        self._open = []
        for call in calls:
            self._timing.update(call)
            if call.start_ns and call.end_ns:
                if call.exact or call.announced or call.op not in _COMPARED:
                    start_ns = call.start_ns + call.queued_ns
                    rows.append(self._row(call, start_ns, max(0, call.end_ns - start_ns)))
                else:
                    self._untimed += 1
            elif not call.failed:
                if not call.announced and call.start_ns and now_ns - call.start_ns >= _WAITING_AFTER_NS:
                    call.announced = True
                    rows.append(self._row(call, call.start_ns, "null"))
                self._open.append(call)
                continue
            self.hooks.released_bytes += call.held_bytes
            call.work = call.group = call.start_event = call.end_event = None
        return rows

    def _row(self, call: Call, start_ns: int, duration_ns: int | str) -> str:
        return (
            f'{self._row_start}"communicator":{_quoted(call.communicator)},"op":"{call.op}","seq":{call.seq},'
            f'"start_ns":{start_ns},"duration_ns":{duration_ns},"bytes":{"null" if call.bytes is None else call.bytes},'
            f'"n_ranks":{call.n_ranks},"step":{call.step}}}'
        )

    def _compute(self, step: Step, end_ns: int) -> str | None:
        """The first step has no start, as it includes setting up."""
        (before, start_ns), self._step_before = self._step_before, (step.number, end_ns)
        if before != step.number - 1 or (took_ns := step.compute_ns(start_ns, end_ns)) is None:
            return None
        times = f'"start_ns":{start_ns},"duration_ns":{took_ns}'
        return f'{self._row_start}"op":"compute","seq":{step.number},{times},"step":{step.number}}}'
