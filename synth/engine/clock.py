"""Moves the fabric through time: ticks through transients, strides through steady stretches and repeated ones.

A regime is a set of active transfers on an unchanged fabric. Its first visit is ticked, in windows that double, until
it is calm; it is then carried forward until something happens. One that never calms, such as a DCQCN sawtooth, is
ticked for a window each time that its age has grown by a set share. What a visit measured is kept, and played back when
the regime comes round again, as it does with each training step.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from fabricscope.model.topology import Floats
from fabricscope.model.units import MS, US
from fabricscope.synth.engine import state
from fabricscope.synth.engine.drift import drift
from fabricscope.synth.engine.network import Network
from fabricscope.synth.engine.stretch import Mark, Stretch, measure

FIRST_WINDOW_NS = 32 * US
LONGEST_WINDOW_NS = 4 * MS
SETTLING_NS = 8 * MS  # of ticks, before a regime that is not calm may be skipped through
STRIDE_PER_AGE = 1.0
CALM = 0.002  # share of a rate by which flows and queues may drift in a calm window
TAKES = 3  # recordings of a regime that random marks play a part in
MEMORY_BYTES = 512 * 2**20

# The transfers that are active, have just started, have just ended, and have run since before the last change.
Regime = tuple[frozenset[int], ...]


@dataclass
class Recording:
    stretches: list[tuple[float, Stretch]] = field(default_factory=list)
    """Each holds until that age."""
    random: bool = False


@dataclass
class Visit:
    began_ns: int
    recording: Recording
    keeping: bool
    """Whether what is measured will stand for later visits."""
    position: int = 0
    ticking_since: Mark | None = None
    window: Mark | None = None
    window_ns: int = 0
    ticked_ns: int = 0
    warm: bool = False
    """Whether the queues are as this regime left them; playing back does not fill them."""


class Clock:
    def __init__(self, network: Network, rng: np.random.Generator, fast_forward: bool = True) -> None:
        self.network, self._rng, self._fast_forward = network, rng, fast_forward
        self.now_ns = 0
        self.ticked_ns = 0
        self.changes = 0
        """How often the fabric has changed."""
        self.depth: Floats = np.zeros(len(network.queues))
        self.highest: Floats = np.zeros(len(network.queues))
        """Each queue's greatest depth in the whole run."""
        self._peak: Floats = np.zeros(len(network.queues))
        self._memory: dict[Regime, list[Recording]] = {}
        self._remembered_bytes = 0
        self._fresh: set[int] = set()
        self._ended: set[int] = set()
        self._carried: set[int] = set()
        self._just_changed = False
        self._one_off: set[int] = set()
        self._visit: Visit | None = None

    def start(self, transfer: int, repeats: bool = True) -> None:
        self._leave()
        self.network.start(transfer)
        self._fresh.add(transfer)
        if not repeats:
            self._one_off.add(transfer)

    def stop(self, transfer: int) -> None:
        self._leave()
        self.network.stop(transfer)
        self._one_off.discard(transfer)
        self._carried.discard(transfer)
        self._ended.add(transfer)

    def forget(self) -> None:
        """Call this with any change to ports, queues or routes: nothing measured before it holds."""
        if self._visit:
            self._catch_up_senders(self._visit)
        self._visit, self._remembered_bytes = None, 0
        self._memory.clear()
        self.changes += 1
        # What these transfers do next is the aftermath of the change, and must not be played back as normal.
        self._carried, self._just_changed = set(self.network.active), bool(self.network.active)
        self.network.touch()

    def take_peaks(self) -> Floats:
        """Each queue's greatest depth since the last call."""
        peak, self._peak = np.maximum(self._peak, self.depth), self.depth.copy()
        return peak

    def run(self, until_ns: int) -> list[int]:
        """Runs to the first tick at or after `until_ns`, or until transfers are done. Stops and returns those."""
        while self.now_ns < until_ns:
            visit = self._visit = self._visit or self._enter()
            stretches = visit.recording.stretches
            while visit.position < len(stretches) and stretches[visit.position][0] <= self.now_ns - visit.began_ns:
                visit.position += 1
            if visit.position < len(stretches):
                self._stride(visit, until_ns)
            else:
                self._tick(visit, until_ns)
            active = self.network.working()[0]
            if done := active[self.network.transfers["done"][active]].tolist():
                for transfer in done:
                    self.stop(transfer)
                return done
        return []

    def _enter(self) -> Visit:
        regime = tuple(map(frozenset, (self.network.active, self._fresh, self._ended, self._carried)))
        self._fresh.clear()
        self._ended.clear()
        if self._just_changed or self._one_off or not self._fast_forward:
            self._just_changed = False
            return Visit(self.now_ns, Recording(), keeping=False)
        if self._remembered_bytes > MEMORY_BYTES:
            self._memory, self._remembered_bytes = {}, 0
        takes = self._memory.setdefault(regime, [])
        if not takes or (takes[0].random and len(takes) < TAKES):
            takes.append(Recording())
            return Visit(self.now_ns, takes[-1], keeping=True)
        return Visit(self.now_ns, takes[self._rng.integers(len(takes))], keeping=True)

    def _leave(self) -> None:
        if self._visit:
            self._catch_up_senders(self._visit)
            self._keep_ticks(self._visit)
        self._visit = None

    def _keep_ticks(self, visit: Visit) -> None:
        mark, visit.ticking_since = visit.ticking_since, None
        if visit.keeping and mark and self.now_ns > mark.at_ns:
            self._record(visit, self.now_ns - visit.began_ns, measure(self.network, mark, self.now_ns))

    def _record(self, visit: Visit, until_age: float, stretch: Stretch) -> None:
        visit.recording.stretches.append((until_age, stretch))
        visit.recording.random |= bool(stretch.counters[:, state.CNP_HANDLED].any())
        self._remembered_bytes += 2 * stretch.counters.nbytes

    def _stride(self, visit: Visit, until_ns: int) -> None:
        network, tick = self.network, self.network.tick_ns
        until_age, stretch = visit.recording.stretches[visit.position]
        wanted = min(math.ceil((until_ns - self.now_ns) / tick) * tick, visit.began_ns + until_age - self.now_ns)
        if stretch.is_still:
            self.now_ns, self.depth = self.now_ns + max(1, math.ceil(wanted / tick - 1e-6)) * tick, stretch.depth
            return
        active, live, _ = network.working()
        flows, transfers = network.flows, network.transfers
        moving = live[stretch.goodput > 0]
        runs_out = (flows["size"][moving] - flows["sent"][moving]) / stretch.goodput[stretch.goodput > 0]
        # A transfer that has been ticked has bytes in queues, and only ticks can bring those home.
        queued = transfers["ticked"][flows["transfer"][moving]]
        last_whole_tick = np.floor(runs_out[queued].min(initial=np.inf) / tick) * tick
        if last_whole_tick < tick:
            self._catch_up_senders(visit)
            visit.recording, visit.position, visit.keeping = Recording(), 0, False
            return
        span = min(wanted, last_whole_tick, runs_out[~queued].min(initial=np.inf))
        network.counters += stretch.counters * span
        flows["sent"][live] += stretch.goodput * span
        flows["delivered"][live] += stretch.goodput * span
        transfers["progress"][active] += stretch.pace * span
        transfers["done"][flows["transfer"][moving[~queued & (runs_out <= span + 1)]]] = True
        self.now_ns += max(1, math.ceil(span / tick - 1e-6)) * tick
        self.depth = stretch.depth
        np.maximum(self._peak, stretch.peak, out=self._peak)

    def _catch_up_senders(self, visit: Visit) -> None:
        """Playing back leaves congestion control where it was. Ticks that follow need it where the recording had it."""
        stretches = visit.recording.stretches
        if stretches and not visit.warm:
            flows, live = self.network.flows, self.network.working()[1]
            control = stretches[min(visit.position, len(stretches) - 1)][1].control
            for name in state.CONTROL_FIELDS:
                flows[name][live] = control[name]
            flows["alpha_in"][live] = flows["cut_in"][live] = 0
            flows["raise_in"][live] = self.network.model["raise_every"]
        visit.warm = True

    def _tick(self, visit: Visit, until_ns: int) -> None:
        network, tick = self.network, self.network.tick_ns
        if self._fast_forward:
            self._open_window(visit)
        if visit.window:
            until_ns = min(until_ns, visit.window.at_ns + visit.window_ns)
        spent = tick * network.tick(
            math.ceil((until_ns - self.now_ns) / tick), self._fast_forward and not self._one_off
        )
        self.now_ns += spent
        self.ticked_ns += spent
        visit.ticked_ns += spent
        self.depth, peak = network.queues["depth"].copy(), network.queues["peak"]
        for peaks in (self._peak, self.highest, *(mark.peak for mark in (visit.window, visit.ticking_since) if mark)):
            np.maximum(peaks, peak, out=peaks)
        peak[:] = 0
        ended = network.transfers["done"][network.working()[0]].any()
        if visit.window and self.now_ns >= visit.window.at_ns + visit.window_ns and not ended:
            self._close_window(visit, visit.window)

    def _open_window(self, visit: Visit) -> None:
        if visit.window:
            return
        self._catch_up_senders(visit)
        visit.window = Mark(self.network, self.now_ns)
        visit.ticking_since = visit.ticking_since or visit.window
        flows = visit.window.flows
        round_trip = 2 * self.network.tick_ns * int((flows["feedback_slots"] * flows["feedback_every"]).max(initial=0))
        shortest = max(FIRST_WINDOW_NS, round_trip, 16 * self.network.tick_ns)
        visit.window_ns = max(shortest, min(2 * visit.window_ns, LONGEST_WINDOW_NS))

    def _close_window(self, visit: Visit, window: Mark) -> None:
        visit.window = None
        age = self.now_ns - visit.began_ns
        if self._is_calm(window):
            stride = math.inf
        elif visit.ticked_ns >= SETTLING_NS:
            tick = self.network.tick_ns
            stride = math.ceil(drift(self.network, window, self.now_ns, STRIDE_PER_AGE * age) / tick) * tick
        else:
            return
        stretch = measure(self.network, window, self.now_ns)
        self._keep_ticks(visit)
        self._record(visit, age + stride, stretch)

    def _is_calm(self, window: Mark) -> bool:
        """No queue grew or shrank, no sender is held back by congestion control, and no flow ran ahead of its peers."""
        network, span = self.network, self.now_ns - window.at_ns
        active, live, _ = network.working()
        flows = network.flows.take(live)
        line = np.repeat(network.ports["rate"], network.classes)
        if (np.abs(network.queues["depth"] - window.depth) > CALM * line * span).any():
            return False
        delivered = flows["delivered"] - window.flows["delivered"]
        posted = flows["posted"] - window.flows["posted"]
        progress = network.transfers["progress"][active] - window.progress
        in_step = progress[np.searchsorted(active, flows["transfer"])] * flows["size"]
        lost = posted * network.ports["corruption"].max(initial=0)
        drift = np.maximum(np.abs(posted - delivered) - lost, np.abs(delivered - in_step) - lost)
        throttled = (delivered > 0) & ((flows["uncut_for"] < span) | (posted > 0.9 * flows["rate"] * span))
        throttled &= flows["rate"] < flows["limit"]
        filling_nic = (network.queues["nic_level"] > 0).any() and delivered.any()
        return not (throttled.any() or filling_nic or (drift > CALM * delivered + 1).any())
