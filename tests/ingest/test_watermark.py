"""The one watermark that workers, the correlator and the relay use."""

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.event_time.watermark import Source, Waiting, Watermark, batch_of, time_of_rows


def waiting(offset, *times):
    return Waiting("t", pl.DataFrame({"at": times}), np.array(times), offset)


def test_it_waits_for_a_source_that_is_behind_but_not_for_a_silent_one():
    watermark = Watermark(grace_ns=10)
    sources = ahead, behind, silent = [Source(position=0, watermark_ns=at_ns) for at_ns in (489, 89, -1)]
    watermark.note(0, 500)
    assert watermark.advance(sources) == -1
    silent.see_end(0, at_ns=10)
    assert watermark.advance(sources) == -1, "all are silent, which gets twice the time"
    watermark.note(11, 501)
    silent.see_end(0, at_ns=11)
    assert watermark.advance(sources) == 89
    for source in (ahead, behind, silent):
        source.see_end(0, at_ns=31)
    assert watermark.advance(sources) == 501


def test_a_steady_flow_has_caught_up_once_it_passes_an_earlier_end():
    source = Source(position=0)
    assert not source.see_end(5, at_ns=1)
    source.position = 4
    assert not source.see_end(7, at_ns=2)
    source.position = 6
    assert (source.see_end(9, at_ns=3), source.caught_up_ns) == (True, 1)


def test_the_checkpoint_stays_at_the_first_message_with_a_row_that_waits():
    source = Source(position=3, watermark_ns=8, waiting=[waiting(0, 1, 2), waiting(1, 9, 3), waiting(2, 4)])
    assert (time_of_rows(source.waiting, 3), time_of_rows(source.waiting, 4)) == (4, AFTER_ALL)
    assert (source.should_pause(7, 4), source.should_pause(8, 4), source.should_pause(7, 5)) == (True, False, False)
    assert (batch_of(source.release(4))["t"]["at"].to_list(), source.checkpoint) == ([1, 2, 3, 4], 1)
    assert (batch_of(source.release(9))["t"]["at"].to_list(), source.checkpoint) == ([9], 3)
