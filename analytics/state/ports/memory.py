"""What each port did before this snapshot: its normal values, and its recent past."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from fabricscope.analytics.state.arrays import Reals, Records, extended
from fabricscope.analytics.state.ports.fabric import Fabric
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MINUTE

NORMAL_OVER_SAMPLES = 60
# Long enough to span the swings of DCQCN at the finest sampling.
RECENT_SAMPLES = 16
FLAP_HALF_LIFE_NS = 20 * MINUTE
DAMAGE_OVER_NS = 10 * MINUTE
"""Damaged frames fade from memory over this long."""

_MEASURES = ("utilization", "ecn_fraction", "peak", "paused", "congested")
_SETTLED_SAMPLES = 5
# A larger fabric is learnt a part at each beat, though no port less often than it is sampled.
PORTS_A_BEAT = 65_536
# A mean that fades further would become a subnormal number, which some processors take far longer over.
_FADED = np.float32(1e-20)
_AT_FIRST: dict[str, np.generic] = {
    **dict.fromkeys((*_MEASURES, "ceiling"), np.float32(np.nan)),
    **dict.fromkeys(("ceiling_ns", "changed_ns", "damaged_ns"), np.int64(-1)),
    **dict.fromkeys(("was_down", "was_up"), np.False_),
    **dict.fromkeys(("samples", "version"), np.uint8(0)),
    **dict.fromkeys(("changes", "damage"), np.float32(0)),
}

Made = TypeVar("Made")


class Memory:
    def __init__(self) -> None:
        self._arrays: dict[str, Records] = {name: np.empty(0, first.dtype) for name, first in _AT_FIRST.items()}
        self.just_changed: Ints = np.empty(0, np.int64)
        """The ports that went down or came up since the previous snapshot."""
        self._beat = -1
        self._made: dict[Hashable, Any] = {}
        self._made_before: dict[Hashable, Any] = {}
        self._owed = [0]
        """For each part of the ports, the beats that it has yet to learn."""

    def grow(self, size: int) -> None:
        self._arrays = {name: extended(array, size, _AT_FIRST[name]) for name, array in self._arrays.items()}

    def move(self, new_ids: Ints, size: int) -> None:
        """To another numbering of the ports, in which those that are gone have a negative id."""
        kept = np.flatnonzero(new_ids >= 0)
        new_ids, self._made = new_ids[kept], {}
        for name, old in self._arrays.items():
            self._arrays[name] = np.full(size, _AT_FIRST[name])
            self._arrays[name][new_ids] = old[kept]

    def kept(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What was made under this key at the previous snapshot, or a new one. The key says all that it rests on."""
        if key not in self._made:
            self._made[key] = self._made_before[key] if key in self._made_before else make()
        made: Made = self._made[key]
        return made

    def version(self, port: int) -> int:
        """It changes whenever the port's normal values do."""
        return int(self._arrays["version"][port])

    def normal(self, measure: str) -> Reals:
        """A running mean of `utilization`, `ecn_fraction`, `peak`, `paused` or `congested`, outside of faults."""
        return self._arrays[measure]

    def settled(self, ports: Ints) -> Mask:
        """Whether these ports have been watched for long enough to have a normal."""
        return np.asarray(self._arrays["samples"][ports] >= _SETTLED_SAMPLES)

    def ceiling(self, fabric: Fabric, ports: Ints) -> Reals:
        """The highest recent utilization, the present included, counting only the time that a port was free to send."""
        return _ceilings(ports, fabric.measures, *self._ceiling_state(fabric))

    @property
    def changes(self) -> Reals:
        """Changes between up and down as of the latest, the older ones fading."""
        return self._arrays["changes"]

    @property
    def changed_ns(self) -> Ints:
        """When each last went down or came up; -1 if it never has."""
        return self._arrays["changed_ns"]

    @property
    def damage(self) -> Reals:
        """Damaged frames or uncorrectable codewords as of the latest, the older ones fading."""
        return self._arrays["damage"]

    @property
    def was_up(self) -> Mask:
        return self._arrays["was_up"]

    def observe(self, fabric: Fabric) -> None:
        """Before detection, so that the recent past includes the present."""
        self._made_before, self._made = self._made, {}
        if fabric.has("up") or fabric.has("transitions"):
            self._count_changes(fabric)
        if len(ports := fabric.damaged_ports):
            self._count_damage(fabric, ports)

    def learn(self, fabric: Fabric, congested: Mask, abnormal: Mask) -> None:
        """After detection, so that a fault never becomes the normal."""
        beat, size = -(-fabric.now_ns // fabric.beat_ns), len(abnormal)
        if beat == self._beat:
            return
        parts = max(1, min(fabric.interval_ns // fabric.beat_ns, -(-size // PORTS_A_BEAT)))
        self._owed = [owed + 1 for owed in (self._owed if parts == len(self._owed) else [0] * parts)]
        means, samples = tuple(self._arrays[name] for name in _MEASURES), self._arrays["samples"]
        for turn in range(beat - min(parts, max(1, beat - self._beat)), beat):
            part = turn % parts
            start, stop = size * part // parts, size * (part + 1) // parts
            beats, self._owed[part] = self._owed[part], 0
            _follow_ceilings(start, stop, fabric.measures, *self._ceiling_state(fabric))
            _follow_means(start, stop, beats, fabric.measures, congested, abnormal, means, samples)
            self._arrays["version"][start:stop] += ~abnormal[start:stop]
        self._beat = beat

    def _ceiling_state(self, fabric: Fabric) -> tuple[Reals, Ints, int, int]:
        return self._arrays["ceiling"], self._arrays["ceiling_ns"], fabric.now_ns, RECENT_SAMPLES * fabric.interval_ns

    def _count_damage(self, fabric: Fabric, ports: Ints) -> None:
        at_ns = fabric.samples(ports, "errors", "uncorrected")[:, 0]
        new = at_ns > self._arrays["damaged_ns"][ports]
        ports, at_ns = ports[new], at_ns[new]
        left = np.exp((self._arrays["damaged_ns"][ports] - at_ns) / DAMAGE_OVER_NS)
        self.damage[ports] = self.damage[ports] * left + fabric.damage(ports)
        self._arrays["damaged_ns"][ports] = at_ns

    def _count_changes(self, fabric: Fabric) -> None:
        """By the port's own count of them, or else as its state is seen to change."""
        counted, changes, was_down = fabric.port("transitions"), self.changes, self._arrays["was_down"]
        told, seen = fabric.troubled, np.flatnonzero(fabric.down != was_down)
        told = told[(counted[told] > 0) & (fabric.port("transitions_heard_ns")[told] > fabric.since_ns)]
        was_down[seen] = fabric.down[seen]
        seen = seen[self.was_up[seen] & np.isnan(counted[seen])]
        self.just_changed = changed = np.union1d(told, seen)
        age_ns = fabric.now_ns - self._arrays["changed_ns"][changed]
        changes[changed] *= 0.5 ** (age_ns.clip(0) / FLAP_HALF_LIFE_NS)
        changes[told] += counted[told]
        changes[seen] += 1
        self._arrays["changed_ns"][changed] = fabric.now_ns
        self._arrays["was_up"] |= fabric.flags.said_up


@compiled
def _ceilings(ports: Ints, measures: Records, ceiling: Reals, since: Ints, now_ns: int, lasts_ns: int) -> Reals:
    found = np.empty(len(ports), np.float32)
    for at, port in enumerate(ports):
        found[at] = _raised(measures[port], ceiling[port], since[port], now_ns, lasts_ns)[0]
    return found


@compiled
def _follow_ceilings(
    start: int, stop: int, measures: Records, ceiling: Reals, since: Ints, now_ns: int, lasts_ns: int
) -> None:
    for port in range(np.uint64(start), np.uint64(stop)):
        ceiling[port], since[port] = _raised(measures[port], ceiling[port], since[port], now_ns, lasts_ns)


@compiled
def _raised(now: Any, ceiling: Any, since_ns: int, now_ns: int, lasts_ns: int) -> tuple[float, int]:
    whole, least = np.float32(1), np.float32(0.2)
    free = now.utilization / (max(whole - now.paused, least) if now.paused > 0 else whole)
    stands = (free < ceiling * np.float32(0.98)) & (now_ns - since_ns <= lasts_ns)
    return ceiling if stands else free, since_ns if stands else now_ns


@compiled
def _follow_means(
    start: int,
    stop: int,
    beats: int,
    measures: Records,
    congested: Mask,
    abnormal: Mask,
    means: tuple[Reals, ...],
    samples: Records,
) -> None:
    """As if the present had been learnt at each of these beats."""
    weights = np.ones(NORMAL_OVER_SAMPLES + 1, np.float32)
    for had in range(len(weights)):
        kept = 1.0
        for beat in range(1, beats + 1):
            kept *= 1 - 1 / min(had + beat, NORMAL_OVER_SAMPLES)
        weights[had] = 1 - kept
    load, marked, peak, paused, crowded = means
    for port in range(np.uint64(start), np.uint64(stop)):
        if not abnormal[port]:
            now, weight = measures[port], weights[samples[port]]
            samples[port] = min(samples[port] + beats, NORMAL_OVER_SAMPLES)
            load[port], peak[port] = _moved(load[port], now.utilization, weight), _moved(peak[port], now.peak, weight)
            marked[port] = _moved(marked[port], now.ecn_fraction, weight)
            paused[port] = _moved(paused[port], now.paused, weight)
            crowded[port] = _moved(crowded[port], np.float32(congested[port]), weight)


@compiled
def _moved(mean: Any, now: Any, weight: Any) -> Any:
    moved = now if mean != mean else mean + (now - mean) * weight
    return mean if now != now else np.float32(0) if moved < _FADED else moved
