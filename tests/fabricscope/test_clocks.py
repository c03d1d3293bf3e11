"""One device whose clock is minutes ahead of or behind the others', in every way of running."""

import polars as pl
import pytest
from typer.testing import CliRunner

import fabricscope
from fabricscope.batch.analysis import analyze_batches
from fabricscope.cli.main import build_app
from fabricscope.config import Config
from fabricscope.ingest.event_time.clock_log import with_offsets
from fabricscope.ingest.event_time.timelines import Timelines
from fabricscope.ingest.event_time.times import AHEAD
from fabricscope.ingest.store import Store
from fabricscope.model.status import Role
from fabricscope.model.tables import QUEUES
from fabricscope.model.units import DAY, MINUTE, MS, SECOND
from tests.analytics.made_up import EPOCH, STORM, analysis, job, links, queues
from tests.fabricscope.test_service import serving, stream

WRONG = {"always": range(40), "stepped": range(5, 40), "stepped back": range(3, 14)}


def polls(samples, ahead_ns=5 * MINUTE):
    """In the order in which they arrive."""
    yield {"links": links()}
    for sample, rows in enumerate(queues(STORM).partition_by("ts_ns")):
        wrong = (pl.col("device") == "spine0") & (sample in samples)
        yield {"queues": rows.with_columns(pl.col("ts_ns") + wrong * ahead_ns)}


def sent(samples, ahead_ns=5 * MINUTE):
    return pl.concat(batch["queues"] for batch in polls(samples, ahead_ns) if "queues" in batch)


def capture(tmp_path, rows):
    (folder := tmp_path / "capture").mkdir()
    links().write_csv(folder / "links.csv")
    rows.sort("ts_ns").write_parquet(folder / "queues.parquet")
    return folder


def outline(incidents):
    return [(one.id, one.kind, one.root, one.start_ns, one.end_ns, one.victims) for one in incidents]


@pytest.fixture(scope="module")
def with_sound_clocks():
    (storm,) = analysis(queues=queues(STORM)).incidents
    assert (storm.kind, len(storm.victims)) == ("pause_storm", 4)
    return outline([storm])


@pytest.mark.parametrize("case", WRONG)
def test_a_clock_that_is_ahead_opens_no_gap_in_batches(case, with_sound_clocks):
    found = analyze_batches(polls(WRONG[case]), Config())
    assert outline(found.incidents) == with_sound_clocks
    assert ["The clock of spine0 was found 5 min ahead" in note for note in found.notes if "clock" in note] == [True]


@pytest.mark.parametrize("case", WRONG)
def test_a_file_in_the_order_of_arrival_shows_the_clock(case, with_sound_clocks, tmp_path):
    links().write_csv(tmp_path / "links.csv")
    sent(WRONG[case]).write_csv(tmp_path / "queues.csv")
    found = fabricscope.analyze(tmp_path)
    assert outline(found.incidents) == with_sound_clocks
    assert any("clock of spine0" in note for note in found.notes)


@pytest.mark.parametrize(("ahead_ns", "said"), [(5 * MINUTE, "5 min ahead"), (-20 * SECOND, "20 s behind")])
def test_sorted_parquet_and_its_store_show_the_clock(ahead_ns, said, with_sound_clocks, tmp_path):
    folder = capture(tmp_path, sent(WRONG["always"], ahead_ns))
    for found in (fabricscope.analyze(folder, store=tmp_path / "store"), fabricscope.analyze(tmp_path / "store")):
        assert outline(found.incidents) == with_sound_clocks
        assert [f"spine0 was found {said}" in note for note in found.notes if "clock" in note] == [True]
    assert outline(fabricscope.analyze(folder, store=tmp_path / "store").incidents) == with_sound_clocks


SECOND_OF, IS_SPINE0 = (pl.col("ts_ns") - EPOCH) // SECOND, pl.col("device") == "spine0"
IS_SWITCH = ~pl.col("device").str.starts_with("host")
IN_SORTED_ROWS = {
    "a step": (IS_SPINE0 & (SECOND_OF > 5)) * (40 * SECOND),
    "behind until it is set": (IS_SPINE0 & (SECOND_OF < 30)) * -MINUTE,
    "all switches": IS_SWITCH * (-5 * MINUTE),
    "all switches step": (IS_SWITCH & (SECOND_OF > 5)) * (5 * MINUTE),
}


@pytest.mark.parametrize("case", IN_SORTED_ROWS)
def test_sorted_rows_show_a_step_and_many_wrong_clocks(case, with_sound_clocks, tmp_path):
    folder = capture(tmp_path, queues(STORM).with_columns(pl.col("ts_ns") + IN_SORTED_ROWS[case]))
    for _ in range(2):
        found = fabricscope.analyze(folder, store=tmp_path / "store")
        assert outline(found.incidents) == with_sound_clocks
        assert len([note for note in found.notes if "clock" in note]) == 1
        assert wrong_rates(Store.open(tmp_path / "store")) == []


@pytest.mark.parametrize("step_ns", [12 * SECOND, 12_300 * MS])
@pytest.mark.parametrize("wrong", [(SECOND_OF > 22) * -1, (SECOND_OF <= 15) * 1], ids=["falls behind", "is set right"])
def test_counters_show_a_step_back_in_sorted_rows(wrong, step_ns, with_sound_clocks, tmp_path):
    rows = queues(STORM).with_columns(pl.col("ts_ns") + (IS_SPINE0 * wrong).cast(pl.Int64) * step_ns)
    found = fabricscope.analyze(capture(tmp_path, rows))
    assert outline(found.incidents) == with_sound_clocks
    assert len([note for note in found.notes if "clock of spine0" in note]) == 1


def offset(*steps):
    """Of spine0, which steps after each of these seconds to that many milliseconds ahead."""
    ahead = pl.lit(0, pl.Int64)
    for second, ahead_ms in steps:
        ahead = pl.when(IS_SPINE0 & (second < SECOND_OF)).then(pl.lit(ahead_ms * MS, pl.Int64)).otherwise(ahead)
    return ahead


STEPS = {
    "back": offset((30, -15_300)),
    "set right": offset((-1, 15_300), (14, 0)),
    "ahead for a while": offset((5, 25_300), (15, 0)),
    "behind for a while": offset((14, -20_300), (45, 0)),
    "an hour ahead for a while": offset((5, 3_500_300), (15, 0)),
    "far back for good": offset((14, -600_300)),
    "twice forward": offset((5, 40_000), (14, 300_000)),
    "twice back": offset((14, -12_300), (50, -30_600)),
    "the same excursion twice": offset((5, 13_300), (15, 0), (40, 13_300), (60, 0)),
}


@pytest.mark.parametrize("case", STEPS)
def test_any_steps_in_sorted_rows_leave_the_incident_and_the_store_right(case, with_sound_clocks, tmp_path):
    folder = capture(tmp_path, queues(STORM, samples=80).with_columns(pl.col("ts_ns") + STEPS[case]))
    # The second time, the incidents are worked out from what the store has.
    for _ in range(2):
        found = fabricscope.analyze(folder, store=tmp_path / "store")
        assert outline(found.incidents) == with_sound_clocks
        assert len([note for note in found.notes if "clock of spine0" in note]) == 1
        assert wrong_rates(Store.open(tmp_path / "store")) == []


@pytest.mark.parametrize("case", ["back", "set right", "ahead for a while", "behind for a while"])
def test_a_store_untangles_steps_that_were_found_on_arrival(case, with_sound_clocks, tmp_path):
    links().write_csv(tmp_path / "links.csv")
    queues(STORM, samples=80).with_columns(pl.col("ts_ns") + STEPS[case]).write_csv(tmp_path / "queues.csv")
    for _ in range(2):
        found = fabricscope.analyze([tmp_path / "links.csv", tmp_path / "queues.csv"], store=tmp_path / "store")
        assert outline(found.incidents) == with_sound_clocks
        assert wrong_rates(Store.open(tmp_path / "store")) == []


def test_a_step_forward_shows_without_any_counter(tmp_path):
    rows = queues().select(pl.col("ts_ns") + offset((5, 40_000)), *QUEUES.series_keys, "peak_bytes")
    found = fabricscope.analyze(capture(tmp_path, rows))
    assert (found.incidents, len([note for note in found.notes if "spine0 was found 40 s ahead" in note])) == ([], 1)


def test_an_outage_between_two_steps_is_still_a_gap(tmp_path):
    rows = queues(samples=100).remove(IS_SPINE0 & SECOND_OF.is_between(30, 55))
    found = fabricscope.analyze(capture(tmp_path, rows.with_columns(pl.col("ts_ns") + offset((10, 60_300), (70, 0)))))
    assert [(one.kind, str(one.root), (one.start_ns - EPOCH) // SECOND) for one in found.incidents] == [
        ("telemetry_gap", "spine0", 29)
    ]


def test_a_device_that_outlasts_the_others_by_the_length_of_its_outage_has_no_wrong_clock(tmp_path):
    rows = queues(samples=80).filter(pl.when(IS_SPINE0).then(~SECOND_OF.is_between(20, 39)).otherwise(SECOND_OF < 60))
    assert not [note for note in fabricscope.analyze(capture(tmp_path, rows)).notes if "clock" in note]


@pytest.mark.parametrize("away", [range(20, 40), range(5, 25), range(50, 75), range(40, 80)])
def test_a_reboot_is_no_step(away, tmp_path):
    rows = queues(samples=80).remove(IS_SPINE0 & SECOND_OF.is_in(list(away)))
    earlier = (IS_SPINE0 & (away[0] > SECOND_OF)).cast(pl.Int64) * 10**15
    found = fabricscope.analyze(capture(tmp_path, rows.with_columns(pl.col(QUEUES.names("counter")) + earlier)))
    assert [(one.kind, str(one.root)) for one in found.incidents] == [("telemetry_gap", "spine0")]
    assert not [note for note in found.notes if "clock" in note]


def test_a_device_that_restarts_and_then_stops_has_no_wrong_clock(tmp_path):
    rows = queues().remove(IS_SPINE0 & (SECOND_OF > 24))
    rows = rows.with_columns(pl.col("tx_bytes") - (IS_SPINE0 & (SECOND_OF > 12)) * (60 * SECOND))
    doubled = rows.filter(IS_SPINE0, SECOND_OF == 4).with_columns(pl.col("ts_ns") + MS)
    found = fabricscope.analyze(capture(tmp_path, pl.concat([rows, doubled])))
    assert [str(one.root) for one in found.incidents] == ["spine0"]
    assert not [note for note in found.notes if "clock" in note]


def wrong_rates(store):
    """Of a port that always sends 40 Gb/s."""
    rates = store.read("queues").filter(device="spine0", port="p3")["gbps"]
    assert rates.null_count() <= 3
    return [one for one in rates.drop_nulls() if one != pytest.approx(40, rel=0.01)]


@pytest.mark.parametrize("ahead_ns", [5 * MINUTE, 12_500 * MS, -12_500 * MS, -12 * SECOND])
@pytest.mark.parametrize("case", ["stepped", "stepped back"])
def test_stored_rates_are_right_across_a_step(case, ahead_ns, tmp_path):
    analyze_batches(polls(WRONG[case], ahead_ns), Config(), store := Store.create(tmp_path / "store"))
    assert wrong_rates(store) == []


@pytest.mark.parametrize("first_ns", [0, 5 * MINUTE])
@pytest.mark.parametrize("gained_ns", [200 * SECOND, -200 * SECOND])
def test_a_clock_that_drifts_through_a_long_recording_is_followed(first_ns, gained_ns):
    at, timelines = pl.int_range(0, 4 * DAY, MINUTE, eager=True), Timelines()
    rows = pl.DataFrame({"t": at}).join(pl.DataFrame({"device": list("abcd")}), how="cross")
    ahead = (pl.col("device") == "a") * (first_ns + pl.col("t") // MINUTE * gained_ns // len(at))
    rows = rows.with_columns(ts_ns=EPOCH + pl.col("t") + ahead, ahead=ahead).sort("ts_ns")
    for part in rows.iter_slices(5000):
        timelines.extend({"queues": part})
    found = with_offsets(QUEUES, rows, timelines.wrong_clocks()[0])
    assert (found[AHEAD].fill_null(0) - found["ahead"]).abs().max() < 2 * SECOND


@pytest.mark.parametrize("wrong", [pl.col("rank") == 2, pl.lit(True)], ids=["one host", "the job"])
@pytest.mark.parametrize("ahead_ns", [5 * MINUTE, -40 * SECOND])
def test_a_wrong_clock_in_timings_leaves_the_job_with_its_storm(wrong, ahead_ns, tmp_path):
    folder = capture(tmp_path, queues(STORM, during=range(25, 35), samples=50))
    timings = job(transfer_ms=lambda step: 900 if 50 <= step < 58 else 100, steps=86)
    timings.with_columns(pl.col("start_ns") + wrong * ahead_ns).write_parquet(folder / "collectives.parquet")
    for _ in range(2):
        (storm,) = fabricscope.analyze(folder, store=tmp_path / "store").incidents
        assert (storm.kind, [one.job for one in storm.jobs]) == ("pause_storm", ["train"])
    CliRunner().invoke(build_app("send"), ["send", str(folder), "--kafka", log := f"file:{tmp_path / 'log'}"])
    assert [one.id for one in stream(log, tmp_path / "served").incidents()] == [storm.id]


@pytest.mark.parametrize("steps", [[(10, 40_000)], [(10, 60_300), (35, 0)], [(20, -15_300)]])
def test_the_steps_of_a_rank_s_clock_leave_the_job_with_its_storm(steps, tmp_path):
    folder = capture(tmp_path, queues(STORM, during=range(25, 35), samples=50))
    timings = job(transfer_ms=lambda step: 900 if 50 <= step < 58 else 100, steps=86)
    like_a_sample = {"ts_ns": "start_ns", "device": pl.when(rank=2).then(pl.lit("spine0"))}
    stamps = timings.with_columns(**like_a_sample).select(pl.col("start_ns") + offset(*steps))
    timings.with_columns(stamps).write_parquet(folder / "collectives.parquet")
    found = fabricscope.analyze(folder)
    assert [(one.kind, [hit.job for hit in one.jobs]) for one in found.incidents] == [("pause_storm", ["train"])]
    assert len([note for note in found.notes if "clock of host2" in note]) == 1


def test_a_rank_that_stalls_at_the_end_has_no_wrong_clock(tmp_path):
    timings = job(compute_ms=lambda step, rank: 90_000 if step == 0 or (step, rank) == (59, 2) else 400)
    entered = pl.when((pl.col("seq") < 59) | (pl.col("op") == "compute")).then("duration_ns")
    timings = timings.remove(seq=59, rank=2, op="all_reduce").with_columns(entered)
    timings.write_parquet(tmp_path / "collectives.parquet")
    assert not [note for note in fabricscope.analyze(tmp_path).notes if "clock" in note]


def test_the_other_tables_say_which_half_of_the_clocks_is_right(tmp_path):
    wrong = pl.col("device").str.starts_with("host") * (-5 * MINUTE)
    folder = capture(tmp_path, queues(STORM).with_columns(pl.col("ts_ns") + wrong))
    job(steps=80).write_parquet(folder / "collectives.parquet")
    assert [(one.kind, one.start_ns) for one in fabricscope.analyze(folder).incidents] == [
        ("pause_storm", EPOCH + 9 * SECOND)
    ]


def test_captures_of_one_device_after_another_have_no_wrong_clocks(tmp_path):
    turn = pl.col("device").rank("dense").cast(pl.Int64)
    folder = capture(tmp_path, queues().with_columns(pl.col("ts_ns") + turn * MINUTE))
    assert not [note for note in fabricscope.analyze(folder).notes if "clock" in note]


@pytest.mark.parametrize("missing", [range(15), range(25, 40), range(10, 30), [*range(12), *range(28, 40)]])
def test_a_device_that_starts_late_or_stops_early_has_no_wrong_clock(missing, tmp_path):
    absent = (pl.col("device") == "spine1") & ((pl.col("ts_ns") - EPOCH) // SECOND).is_in(list(missing))
    assert not [
        note for note in fabricscope.analyze(capture(tmp_path, queues().remove(absent))).notes if "clock" in note
    ]


def test_send_tells_the_service_what_it_found(with_sound_clocks, tmp_path):
    rows, log = sent(WRONG["always"], -2 * MINUTE), f"file:{tmp_path / 'log'}"
    sending = CliRunner().invoke(build_app("send"), ["send", str(capture(tmp_path, rows)), "--kafka", log])
    assert "spine0 was found 2 min behind" in sending.output
    store = stream(log, tmp_path / "store")
    assert outline(store.incidents()) == with_sound_clocks
    assert store.read("queues", columns=rows.columns).sort(rows.columns).equals(rows.sort(rows.columns))


@pytest.mark.parametrize(
    ("case", "ahead_ns", "said"), [("stepped", 5 * MINUTE, "5 min ahead"), ("always", -2 * MINUTE, "2 min behind")]
)
def test_a_wrong_clock_splits_no_tree_among_workers(tmp_path, with_sound_clocks, caplog, case, ahead_ns, said):
    with serving(f"file:{tmp_path / 'log'}", tmp_path / "store", [Role.ALL] * 2) as (store, publisher):
        for batch in polls(WRONG[case], ahead_ns):
            publisher.publish(batch)
    assert outline(store.incidents()) == with_sound_clocks
    assert f"The clock of spine0 was found {said}" in caplog.text


@pytest.mark.parametrize(("case", "ahead"), [("always", {"spine0": 5 * MINUTE}), ("stepped back", {})])
def test_a_restart_keeps_the_offset_and_the_store_keeps_the_times(tmp_path, with_sound_clocks, case, ahead):
    batches, places = list(polls(WRONG[case])), (f"file:{tmp_path / 'log'}", tmp_path / "store")
    stream(*places, *batches[:13])
    store = stream(*places, *batches[13:])
    assert outline(store.incidents()) == with_sound_clocks
    rows = sent(WRONG[case])
    assert store.read("queues", columns=rows.columns).sort(rows.columns).equals(rows.sort(rows.columns))
    assert store.statuses()[0].clocks_ahead_ns == ahead
