"""Finds the wrong clocks in one partition or file, by holding each device's time against the majority's.

A device that jumps out of step is in doubt, and its rows are held. If the others follow it, it was right. If it keeps
the same distance from them for three polls, its clock is off by that much. `ts_ns` is always left as it came.
"""

import time
from dataclasses import dataclass

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.clock_offsets import Offsets
from fabricscope.ingest.event_time.majority import POLL_NS, TOLERANCE_NS, Majority, is_on_time
from fabricscope.ingest.event_time.sightings import VOTERS, Sighting, Sightings, listed, stretches
from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL, WRITTEN, clock_names, event_times, moved_by
from fabricscope.ingest.validation.rows import rejects_frame
from fabricscope.model.schema import Batch, Table, concat
from fabricscope.model.tables import REJECTS
from fabricscope.model.units import HOUR, MINUTE, MS, SECOND

_POLLS_TO_DECIDE = 3
_ROUNDED_TO_NS = 100 * MS
# A doubt ends when its device has been silent for this long in event time, or its whole source by the wall clock.
_DEVICE_SILENT_NS, _SOURCE_SILENT_NS = 6 * MINUTE, 90 * SECOND
_NO_RECORD_NS = 2**62
_STRAY = "its time is over an hour ahead of the rows around it, and no others followed it there"


@dataclass
class _Verdict:
    ahead_ns: int | None = None
    stray: bool = False


@dataclass(kw_only=True)
class _Doubt(_Verdict):
    """It becomes the verdict on the rows that it holds. Until then `ahead_ns` is the offset that the device had."""

    offset: int
    first: Sighting
    first_witness: Sighting
    last: Sighting
    witness: Sighting
    polls: int = 0

    @property
    def lead_ns(self) -> int:
        return self.first.skew_ns - self.first_witness.skew_ns - (self.ahead_ns or 0)


class Clocks:
    def __init__(
        self, table: Table, source: str, offsets: Offsets | None = None, correct: bool = True, reject: bool = True
    ) -> None:
        """Collectives have no steady pace, so theirs is a wrong clock only if it is ahead of their records."""
        self._table, self._source, self.offsets, self._reject = table, source, offsets or Offsets(), reject
        self._future_ns = TOLERANCE_NS if correct else HOUR
        self._least_ns = TOLERANCE_NS if correct and table.shape == "samples" else HOUR
        self._sightings, self._majority, self._doubts = Sightings(self._least_ns), Majority(), dict[str, _Doubt]()
        self._odd: set[str] = set()
        """The devices that were not in step when they were last seen."""
        self._in_step_ns: dict[str, int] = {}
        """Their last times that were not in doubt."""
        self._skipping = False
        self._held, self._held_for = table.empty(), list[tuple[int, int, _Verdict]]()
        self._offset = self._came_ns = self._written_ns = self._checked_ns = 0

    @property
    def held_from(self) -> int:
        """The offset in the log before which no row is held."""
        return min((doubt.offset for doubt in self._doubts.values()), default=AFTER_ALL)

    @property
    def overdue(self) -> bool:
        return bool(self._doubts) and time.monotonic_ns() - self._came_ns > _SOURCE_SILENT_NS

    def correct(self, rows: pl.DataFrame, offset: int = 0) -> Batch:
        """The rows to use now, with `AHEAD` if a clock among them is wrong, and any `rejects`."""
        written, rows = rows.get_column(WRITTEN, default=None), rows[[one for one in rows.columns if one != WRITTEN]]
        if rows.is_empty() or self._table.shape == "events":  # which have no pace to judge by
            return {self._table.name: rows}
        self._offset, self._came_ns, times = offset, time.monotonic_ns(), event_times(self._table, rows)
        skews, usual_ns = times - self._stamps(written), self._majority.skew_ns
        seen = pl.DataFrame({"device": clock_names(self._table, rows), "time": times, "skew": skews})
        odd = self._odd or self.offsets.devices or skews.max() > self._future_ns >= abs(usual_ns or 0)
        if odd or usual_ns is None or self._sightings.has_jump(skews, usual_ns):
            self._examine(self._sightings.of(seen))
        else:
            self._skipping, self._majority.skew_ns = True, int(skews[-1])
        self._sightings.remember(seen)
        if not self._held_for:
            return {self._table.name: rows}
        return self._part(concat([{"": self._held}, {"": rows}])[""] if self._held.height else rows)

    def give_up(self) -> Batch:
        """The rows that are held, for when nothing more will come to decide about them."""
        for doubt in list(self._doubts.values()):
            self._close(doubt)
        return self._part(self._held)

    def _stamps(self, written: pl.Series | None) -> np.ndarray | int:
        """A sender's own clock may be wrong too, so its timestamps count neither backwards nor into the future."""
        if written is None or not (stamps := written.to_numpy()).all():
            return _NO_RECORD_NS
        stamps = np.maximum.accumulate(stamps.clip(self._written_ns, time.time_ns()))
        self._written_ns = int(stamps[-1])
        return stamps

    def _examine(self, sightings: pl.DataFrame) -> None:
        majority, future_ns = self._majority, time.time_ns() + HOUR
        if self._skipping:
            majority.skip_to(self._sightings.latest())
        self._skipping = False
        if not majority.recent:  # the first devices are held against those that come after them
            firsts = sightings.filter(pl.col("last_ns").is_between(0, future_ns))
            majority.add(listed(firsts.filter(pl.col("skew_ns").abs() <= TOLERANCE_NS).head(1)))
            majority.add(listed(firsts.filter(pl.col("device").is_first_distinct()).head(VOTERS)))
        watched = self._sightings.suspects(sightings, majority.skew_ns) | self._odd | self.offsets.devices.keys()
        suspect = sightings["first_ns"] > future_ns
        if majority.on_time or (sightings["skew_ns"].abs() <= TOLERANCE_NS).any():
            suspect |= sightings["skew_ns"] > self._future_ns
        watched.update(sightings["device"].filter(suspect))
        self._in_step_ns |= self._sightings.last_times(watched - self._odd)
        for skipped, stretch in stretches(sightings, watched):
            majority.skip_to(skipped)
            self._end_followed_doubts()
            for one in (one for one in stretch if one.last_ns != BEFORE_ALL):
                if majority.recent and one.first_ns > max(future_ns, majority.recent[-1].last_ns + HOUR):
                    verdict: _Verdict | None = _Verdict(stray=self._reject)
                else:
                    majority.follow_records(one)
                    verdict = self._judge(one)
                    majority.add([one])
                if verdict:
                    self._held_for.append((self._held.height + one.start, self._held.height + one.stop, verdict))
        self._in_step_ns = {device: self._in_step_ns[device] for device in self._odd & self._in_step_ns.keys()}
        self._end_silent_doubts()

    def _end_silent_doubts(self) -> None:
        for doubt in list(self._doubts.values()):
            if (now := self._majority.witness(doubt.last)) and now.last_ns - doubt.witness.last_ns > _DEVICE_SILENT_NS:
                doubt.witness = now
                self._close(doubt)

    def _end_followed_doubts(self) -> None:
        """Devices were right if the majority has since moved to their time."""
        if (usual_ns := self._majority.skew_ns) is None or abs(usual_ns - self._checked_ns) <= TOLERANCE_NS:
            return
        self._checked_ns = usual_ns
        for doubt in list(self._doubts.values()):
            if np.sign(doubt.lead_ns) * (doubt.last.skew_ns - (doubt.ahead_ns or 0) - usual_ns) <= self._least(
                doubt.last
            ):
                del self._doubts[doubt.last.device]
                self._in_step(doubt.last)

    def _least(self, one: Sighting) -> int:
        """By which it has to be off."""
        return self._future_ns if one.skew_ns > TOLERANCE_NS else self._least_ns

    def _in_step(self, one: Sighting, late: bool = False) -> None:
        self._in_step_ns[one.device] = one.last_ns
        if not late:
            self._odd.discard(one.device)

    def _judge(self, one: Sighting) -> _Verdict | None:
        usual_ns = self._majority.skew_ns
        plain = one.device not in self._doubts and one.device not in self.offsets.devices
        if plain and usual_ns is not None and abs(one.skew_ns - usual_ns) <= self._least(one):
            self._in_step(one)
            return None
        witness = self._majority.witness(one)
        self._end_followed_doubts()
        self._odd.add(one.device)
        if (doubt := self._doubts.get(one.device)) and self._follow(doubt, one, witness):
            return doubt
        ahead_ns = self.offsets.of(one.device, one.last_ns)
        if ahead_ns and is_on_time(one) and 2 * abs(one.skew_ns) < abs(ahead_ns):
            ahead_ns = self.offsets.put(one.device, 0, one.last_ns)
        if witness:
            doubt = _Doubt(
                ahead_ns=ahead_ns, offset=self._offset, first=one, first_witness=witness, last=one, witness=witness
            )
            if self._has_jumped(doubt):
                self._doubts[one.device] = doubt
                return doubt
            self._in_step(one, late=abs(doubt.lead_ns) > self._least_ns)
        return None if ahead_ns is None else _Verdict(ahead_ns)

    def _has_jumped(self, doubt: _Doubt) -> bool:
        """A device whose own time went on as usual has not: its rows are late, or those of the others are."""
        one, lead_ns, before_ns = doubt.first, doubt.lead_ns, self._in_step_ns.get(doubt.first.device)
        if abs(lead_ns) <= self._least(one) or is_on_time(one) or (lead_ns < 0 and self._least_ns == HOUR):
            return False
        if before_ns is None or (lead_ns > 0 and _is_future(doubt)):
            return True
        return one.first_ns < before_ns - TOLERANCE_NS if lead_ns < 0 else one.first_ns - before_ns > lead_ns // 2

    def _follow(self, doubt: _Doubt, one: Sighting, witness: Sighting | None) -> bool:
        """Whether this sighting belongs to the doubt. If the device has jumped again, the doubt ends without it."""
        doubt.witness = witness or one
        lead_ns = one.skew_ns - doubt.witness.skew_ns - (doubt.ahead_ns or 0)
        if witness is None or 2 * abs(lead_ns - doubt.lead_ns) > abs(doubt.lead_ns):
            self._close(doubt)
            return False
        if one.last_ns - doubt.last.last_ns >= POLL_NS:
            doubt.polls, doubt.last = doubt.polls + 1, one
        # A time after that of its own record is proof enough after one poll.
        if doubt.polls >= (1 if lead_ns > 0 and _is_future(doubt) else _POLLS_TO_DECIDE):
            poll_ns = (one.last_ns - doubt.first.last_ns) // doubt.polls
            steady = abs(lead_ns - doubt.lead_ns) <= 0.4 * doubt.polls * poll_ns
            plain = _POLLS_TO_DECIDE * poll_ns < abs(doubt.lead_ns) or (_is_future(doubt) and is_on_time(witness))
            self._close(doubt, steady and plain and doubt.lead_ns <= HOUR)
        return True

    def _close(self, doubt: _Doubt, proven: bool = False) -> None:
        """Without proof, rows get whichever offset of their device fits best. None is left in the future."""
        device, lead_ns = doubt.first.device, doubt.lead_ns
        del self._doubts[device]
        found_ns = round(((doubt.ahead_ns or 0) + lead_ns) / _ROUNDED_TO_NS) * _ROUNDED_TO_NS
        nearest_ns = self.offsets.nearest(device, found_ns)
        # Rows that are read again after a restart must be given the same times.
        found_ns = nearest_ns if abs(nearest_ns - found_ns) <= max(TOLERANCE_NS, abs(lead_ns) // 3) else found_ns
        left_behind = doubt.witness.last_ns - doubt.first_witness.last_ns >= POLL_NS
        if proven:
            doubt.ahead_ns = self.offsets.put(device, found_ns, doubt.last.last_ns)
        elif lead_ns > HOUR:
            unopposed = doubt.witness is doubt.first_witness and doubt.witness.device == device
            lone = doubt.last.last_ns - doubt.first.first_ns < POLL_NS and not unopposed
            doubt.stray = self._reject and doubt.first.last_ns - doubt.witness.last_ns > HOUR and (left_behind or lone)
        elif _is_future(doubt) or doubt.ahead_ns is not None:
            doubt.ahead_ns = found_ns if _is_future(doubt) else nearest_ns
        if proven or not (left_behind or doubt.stray):
            self._in_step_ns[device] = doubt.last.last_ns

    def _part(self, rows: pl.DataFrame) -> Batch:
        """Carries out the verdicts, and holds the rows that have none yet."""
        verdicts, self._held_for, count = self._held_for, [], 0
        held, stray, moved = np.zeros((3, rows.height), np.bool_)
        offsets, doubts = np.zeros(rows.height, np.int64), set(map(id, self._doubts.values()))
        for start, stop, verdict in verdicts:
            if id(verdict) in doubts:
                held[start:stop] = True
                self._held_for.append((count, count := count + stop - start, verdict))
            elif verdict.stray:
                stray[start:stop] = True
            elif verdict.ahead_ns is not None:
                moved[start:stop], offsets[start:stop] = True, verdict.ahead_ns
        self._held, batch = rows.filter(held) if count else self._table.empty(), {}
        if stray.any():
            texts = rows.filter(stray).select(pl.struct(self._table.schema.names()).struct.json_encode()).to_series()
            batch[REJECTS.name] = rejects_frame(self._source, "after the others", _STRAY, texts)
        if moved.any():
            rows = moved_by(rows, pl.when(pl.Series(moved)).then(pl.Series(offsets)))
        return batch | {self._table.name: rows.filter(~held & ~stray) if count or batch else rows}


def _is_future(doubt: _Doubt) -> bool:
    """By the timestamp of its own record."""
    return doubt.first.skew_ns - (doubt.ahead_ns or 0) > TOLERANCE_NS
