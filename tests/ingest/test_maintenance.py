import itertools
import json
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from deltalake.exceptions import CommitFailedError
from polars.testing import assert_frame_equal

import fabricscope
from fabricscope.config import Config
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import record_incidents
from fabricscope.ingest.store.maintenance import compaction, schedule
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.ingest.store.maintenance.table_files import TableFiles
from fabricscope.ingest.store.maintenance.totals import Totals
from fabricscope.model.derived_tables import STORED
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.settings import validate
from fabricscope.model.units import DAY, HOUR, MINUTE, SECOND
from fabricscope.service import maintenance as service_maintenance
from tests.analytics.made_up import EPOCH, STORM, analysis, job, ports, queues
from tests.environment import cli
from tests.sql.stores import storm
from tests.waiting import eventually

KEYS = ["start_ns", "device", "port", "queue"]


@pytest.fixture
def store(tmp_path):
    return Store.create(tmp_path / "store")


def samples(minutes, devices=("a", "b")):
    """A sample every ten minutes, of uneven intervals. A fifth of the rates are unknown, and all of `ecn_fraction`."""
    keys = [(EPOCH + m * MINUTE, device, "p1", queue) for m in minutes[::10] for device in devices for queue in (3, 4)]
    random, n = np.random.default_rng(minutes.start), len(keys)
    rows = pl.DataFrame(keys, schema=["ts_ns", *KEYS[1:]], orient="row").with_columns(
        interval_ns=random.integers(500, 700, n) * SECOND,
        gbps=pl.Series(np.where(random.random(n) < 0.2, np.nan, random.random(n) * 400), nan_to_null=True),
        paused_fraction=random.random(n),
        drops=random.integers(0, 9, n),
        peak_bytes=random.integers(0, 10**7, n),
    )
    return STORED["queues"].complete(rows)


def write(store, *frames):
    for frame in frames:
        store.tables["queues"].append(frame)
    return pl.concat(frames)


def tidy(store, **settings):
    return StoreMaintenance(store, MaintenanceSettings(**settings), thorough=True).round()


def assert_rolled_up(store, rows, period_ns=HOUR):
    def mean(name):
        return f"sum({name} * interval_ns) / sum(interval_ns) FILTER ({name} IS NOT NULL) AS {name}"

    db = fabricscope.connect(store).register("given", rows)
    expected = db.sql(
        f"""SELECT ts_ns // {period_ns} * {period_ns} AS start_ns, device, port, queue, count(*) AS samples,
                   min(ts_ns) AS first_ns, max(ts_ns) AS last_ns, sum(interval_ns)::BIGINT AS covered_ns,
                   {mean("paused_fraction")}, {mean("ecn_fraction")}, {mean("gbps")}, max(gbps) AS max_gbps,
                   max(peak_bytes) AS max_peak_bytes, sum(drops)::BIGINT AS drops
            FROM given GROUP BY ALL"""
    ).pl()
    assert_frame_equal(db.sql("FROM queue_rollups").pl().select(expected.columns).sort(KEYS), expected.sort(KEYS))


def test_rollups_are_weighted_by_time_and_leave_the_unknown_unknown(store):
    rows = write(store, samples(range(150)), samples(range(150, 200)))
    assert tidy(store) == {"queues": {"files_split": 2, "periods_rolled_up": 4, "rows_settled": 80}}
    assert_rolled_up(store, rows)
    assert_frame_equal(store.read("queues"), rows, check_row_order=False)
    assert tidy(store) == {}, "merging files is no reason to roll a period up again"


def test_ports_roll_up_their_errors_and_time_down(store):
    def state(sample, port):
        return {"rx_errors": 3 * sample, "up": sample < 30} if port == "leaf0:p1" else {}

    analysis(store=store, ports=ports(state))
    tidy(store)
    found = store.read("port_rollups").filter(device="leaf0", port="p1")
    columns = ("samples", "covered_ns", "errors", "down_samples", "discards", "tx_gbps")
    assert found.select(columns).rows() == [(40, 39 * SECOND, 117, 10, None, None)]


def test_a_late_sample_is_merged_and_its_period_alone_is_rolled_up_again(store):
    rows = queues(STORM, every=10 * MINUTE)
    late = pl.col("ts_ns") == EPOCH + 150 * MINUTE
    analysis(store=store, queues=rows.filter(~late))
    tidy(store)
    analysis(store=store, queues=rows.filter(late))
    assert tidy(store)["queues"]["periods_rolled_up"] == 1
    assert store.read("queue_rollups")["samples"].sum() == rows.height
    assert_rolled_up(store, store.read("queues"))


def test_a_worker_behind_by_more_than_the_retention_is_counted_once(store):
    def part(minutes, device):
        return samples(minutes, [device]).with_columns(pl.col("gbps").fill_null(1))

    rows = [part(range(600), "ahead"), part(range(90), "behind"), part(range(90, 600), "behind")]
    for frame in (*rows, rows[1]):
        write(store, frame)
        tidy(store, retention="2h")
        assert store.time_range("queues")[0] == EPOCH + 7 * HOUR
    assert_rolled_up(store, pl.concat(rows))


def test_beside_a_service_periods_settle_first_but_never_expire_unrolled(store):
    rows, ahead = write(store, samples(range(300))), [0]
    keeper = StoreMaintenance(store, MaintenanceSettings(retention="2h"), clock=lambda: time.time_ns() + ahead[0])
    keeper.round()
    assert store.time_range("queues")[0] == EPOCH + 2 * HOUR
    assert_rolled_up(store, rows.filter(pl.col("ts_ns") < EPOCH + 2 * HOUR))
    for ahead[0], hours in [(3 * MINUTE, 4), (HOUR, 5)]:
        keeper.round()
        assert_rolled_up(store, rows.filter(pl.col("ts_ns") < EPOCH + hours * HOUR))


def test_without_room_only_the_roll_ups_that_hold_up_expiry_are_made(store):
    rows, room = write(store, samples(range(300))), threading.Semaphore(0)
    keeper = StoreMaintenance(store, MaintenanceSettings(retention="2h"), thorough=True, room=room)
    keeper.round()
    assert_rolled_up(store, rows.filter(pl.col("ts_ns") < EPOCH + 2 * HOUR))
    assert store.time_range("queues")[0] == EPOCH + 2 * HOUR
    assert not room.acquire(blocking=False)
    room.release()
    keeper.round()
    assert_rolled_up(store, rows)
    assert room.acquire(blocking=False)


def test_a_service_expires_a_backlog_at_once_however_long_settling_takes(store, monkeypatch):
    stuck, expired = threading.Event(), threading.Event()
    monkeypatch.setattr(StoreMaintenance, "pack", lambda _, stop: (stuck.set(), stop.wait()))
    monkeypatch.setattr(service_maintenance, "_LOOK_EVERY_S", 0.01)
    monkeypatch.setattr(service_maintenance, "_TIDY_EVERY_S", 10**6)
    maintenance = service_maintenance.Maintenance(store, Config(pipeline={"retention": "2h"}))
    maintenance.start()
    try:
        write(store, samples(range(300)))
        for hours in range(1200):
            maintenance.diagnosed_ns = EPOCH + hours * HOUR
            if stuck.is_set() and store.time_range("queues")[0] == EPOCH + 2 * HOUR:
                expired.set()
                break
            time.sleep(0.05)
    finally:
        maintenance.close()
    assert expired.is_set()


@pytest.mark.parametrize(("urgent", "expected"), [(False, 60), (True, 120)])
def test_compaction_waits_one_more_round_for_an_urgent_check_and_retention_does_not(
    store, monkeypatch, urgent, expected
):
    """Each thread has a clock of its own, which gains a second whenever it is read."""
    clocks, began = defaultdict(itertools.count), {}

    def now():
        return next(clocks[threading.current_thread().name])

    for name in ("pack", "retain"):
        monkeypatch.setattr(StoreMaintenance, name, lambda *_, name=name: began.setdefault(name, now() - 1))
    monkeypatch.setattr(service_maintenance, "time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr(service_maintenance, "_LOOK_EVERY_S", 0.001)
    monkeypatch.setattr(service_maintenance.CapacityWatch, "urgent", urgent)
    (maintenance := service_maintenance.Maintenance(store, Config())).start()
    try:
        eventually(lambda: len(began) == 2)
    finally:
        maintenance.close()
    assert began == {"retain": 60, "pack": expected}


def test_old_rows_expire_while_a_writer_keeps_replacing_the_newest_file(store, monkeypatch):
    def overtaken(*_):
        raise CommitFailedError("another writer has changed these files")

    old = write(store, samples(range(60)), samples(range(60, 120)))
    new = write(store, samples(range(120, 150)), samples(range(150, 400)))
    monkeypatch.setattr(compaction, "split", overtaken)
    tidy(store, retention="1h")
    assert store.read("queues").height == new.height
    assert_rolled_up(store, old)


def test_a_new_period_length_applies_from_then_on(store):
    rows = write(store, samples(range(180)))
    tidy(store)
    rows = pl.concat([rows, write(store, samples(range(180, 360)), samples(range(60), ["late"]))])
    tidy(store, rollup_period="2h")
    spans = store.read("queue_rollups").group_by("start_ns", "end_ns").agg(pl.sum("samples")).sort("start_ns")
    hours = [((start - EPOCH) // HOUR, (end - EPOCH) // HOUR, n) for start, end, n in spans.rows()]
    assert hours == [(0, 1, 36), (1, 2, 24), (2, 3, 24), (3, 4, 24), (4, 6, 48)]


def test_on_s3_samples_are_split_rolled_up_and_expired(s3):
    store = Store.create(s3)
    rows = write(store, samples(range(180)))
    tidy(store, retention="1h")
    assert_rolled_up(store, rows)
    assert store.time_range("queues")[0] == EPOCH + HOUR


@pytest.mark.parametrize("commits", range(5))
def test_a_crash_before_any_commit_loses_and_repeats_nothing(store, monkeypatch, commits):
    rows, swap, left = write(store, samples(range(150)), samples(range(150, 180))), TableFiles.swap, [commits]

    def crashing(*arguments, **named):
        left[0] -= 1
        if left[0] < 0:
            raise KeyboardInterrupt
        swap(*arguments, **named)

    monkeypatch.setattr(TableFiles, "swap", crashing)
    with pytest.raises(KeyboardInterrupt):
        tidy(store, retention="30m")
    monkeypatch.undo()
    tidy(store, retention="30m")
    assert_rolled_up(store, rows)
    assert store.read("queues").height == 24


@pytest.mark.parametrize("rolled_before", [False, True])
def test_a_round_that_was_overtaken_does_not_commit_its_older_rows(store, monkeypatch, rolled_before):
    frames, rows_of = [write(store, samples(range(60)))], Totals.rows
    if rolled_before:
        tidy(store)
        frames.append(write(store, samples(range(60), ["c"])))

    def overtaken(*arguments, **named):
        monkeypatch.undo()
        frames.append(write(store, samples(range(60), ["late"]), samples(range(180, 240))))
        tidy(Store.open(store.location), retention="1h")
        return rows_of(*arguments, **named)

    monkeypatch.setattr(Totals, "rows", overtaken)
    tidy(store)
    assert_rolled_up(store, pl.concat(frames))


@pytest.mark.parametrize("stray_ns", [EPOCH + 30 * DAY, 2**63 - 1])
def test_an_absurd_timestamp_expires_nothing(store, stray_ns):
    rows = samples(range(180))
    write(store, pl.concat([rows, rows[:1].with_columns(ts_ns=pl.lit(stray_ns))]))
    tidy(store, retention="1d", rollup_retention="2d")
    assert store.read("queues").height == rows.height + 1


def test_each_kind_of_row_has_its_own_retention(store):
    def left():
        db = fabricscope.connect(store)
        names = ("queues", "collectives", "queue_rollups", "tails", "placement")
        old = [n for n in names if db.sql(f"FROM {n} WHERE {STORED[n].time or 'end_ns'} < {EPOCH + DAY}").fetchall()]
        return old + [incident.id for incident in store.incidents()]

    for days in (0, 10):
        shift = days * DAY
        timings = job(name=f"job{days}").with_columns(pl.col("start_ns") + shift)
        analysis(store=store, queues=queues().with_columns(pl.col("ts_ns") + shift), collectives=timings)
    store.upsert("placement", pl.DataFrame({"job": ["job0"], "rank": 0, "end_ns": EPOCH + HOUR}))
    resolved = {"state": "resolved", "end_ns": EPOCH + HOUR}
    record_incidents(
        store, [storm(id="old"), storm(id="open"), storm(id="old", **resolved), storm(id="last", **resolved)], 0
    )
    tidy(store, retention="1d")
    assert left() == ["queue_rollups", "tails", "placement", "open", "old", "last"]
    tidy(store, retention="1d", rollup_retention="5d", incident_retention="20d")
    assert left() == ["open", "old", "last"]
    tidy(store, incident_retention="5d")
    assert left() == ["open", "last"]
    with pytest.raises(InputError, match="outlive their samples"):
        validate(MaintenanceSettings, {"retention": "7d", "rollup_retention": "1d"}, "config.yaml")


def test_rejects_and_untimed_collectives_expire_by_the_wall_clock(store):
    now_ns = time.time_ns()
    rejects = pl.DataFrame({"received_ns": [now_ns - 2 * DAY, now_ns], "source": "s", "position": "1", "reason": "r"})
    store.tables["rejects"].append(rejects)
    store.tables["collectives"].append(job(steps=2).with_columns(start_ns=None))
    for days, sizes in [(0, [1, 16]), (2, [0, 0])]:
        StoreMaintenance(
            store, MaintenanceSettings(retention="1d"), clock=lambda days=days: time.time_ns() + days * DAY
        ).round()
        assert [store.read(name).height for name in ("rejects", "collectives")] == sizes


def test_merging_keeps_files_narrow_in_time_and_within_its_allowance(store, monkeypatch):
    monkeypatch.setattr(compaction, "FILE_ROWS", 20)
    monkeypatch.setattr(schedule, "MERGED_ROWS_A_ROUND", 20)
    write(store, *(samples(range(minute, minute + 1)) for minute in (5, 2, 7, 0, 3, 6, 1, 4, 70, 71)))
    keeper = StoreMaintenance(store, MaintenanceSettings())
    assert [keeper.round() for _ in range(3)] == [{"queues": {"files_merged": n}} for n in (5, 3)] + [{}]
    spans = store.tables["queues"].files().select((pl.col("min.ts_ns", "max.ts_ns") - EPOCH) // MINUTE)
    assert sorted(spans.rows()) == [(0, 4), (5, 7), (70, 70), (71, 71)]


def test_a_merge_in_parts_keeps_columns_that_only_some_files_have(store, monkeypatch):
    monkeypatch.setattr(compaction, "ROW_GROUP_ROWS", 8)
    for minute in range(4):
        rows = samples(range(minute, minute + 1)).reverse()
        write(store, rows.with_columns(depth_bytes=7 if minute == 2 else None, gbps=None if minute < 2 else 1.5))
    write(store, samples(range(70, 71)))
    before = store.read("queues").sort("device", "port", "queue", "ts_ns")
    assert StoreMaintenance(store, MaintenanceSettings()).round() == {"queues": {"files_merged": 4}}
    assert_frame_equal(store.read("queues").sort("device", "port", "queue", "ts_ns"), before)


def test_collectives_without_a_time_are_merged_whole(store):
    rows = job(steps=20).with_columns(start_ns=None)
    for part in rows.partition_by("seq"):
        store.tables["collectives"].append(part)
    before = store.read("collectives").sort("op", "seq", "rank")
    assert StoreMaintenance(store, MaintenanceSettings(), thorough=True).round() == {
        "collectives": {"files_merged": 20}
    }
    assert_frame_equal(store.read("collectives").sort("op", "seq", "rank"), before)


def test_what_a_killed_writer_left_goes_after_an_hour_and_files_in_use_stay(store):
    rows = write(store, samples(range(10)), samples(range(10, 20)), samples(range(70, 80)))
    folder, reader = store.path / "queues", store.tables["queues"].dataset()
    left = [folder / name for name in ("part-1.parquet", "part-2.parquet#1", "part-3.parquet", "part-4.parquet#1")]
    for file in left[:2]:
        file.write_bytes(b"PAR1")
    for file in folder.glob("*.parquet*"):
        os.utime(file, (time.time() - 4000,) * 2)
    for file in left[2:]:
        file.write_bytes(b"PAR1")
    assert [tidy(store).get("queues", {}).get("rows_settled") for _ in range(2)] == [12, None]
    assert [file.exists() for file in left] == [False, False, True, True]
    assert reader.count_rows() == store.read("queues").height == rows.height


def test_a_damaged_table_is_reported_and_holds_up_no_other(store):
    write(store, samples(range(60)))
    store.tables["ports"].append(ports(lambda sample, port: {}, samples=2))
    next((store.path / "queues").glob("*.parquet")).write_bytes(b"not Parquet")
    with pytest.raises(UnavailableError, match="queues"):
        tidy(store)
    assert store.read("port_rollups").height == 24


def test_readers_count_right_while_two_writers_append_and_two_rounds_of_maintenance_race(store):
    """Each commit is whole and in order, so a device's samples in any one snapshot have no hole and no repeat."""
    finished = threading.Event()

    def writer(device):
        own = Store.open(store.location)
        steps = (samples(range(m, m + 40), [device]).with_columns(gbps=1.0) for m in range(0, 640, 40))
        return pl.concat([(write(own, step), time.sleep(0.1))[0] for step in steps])

    def keeper():
        own = Store.open(store.location)
        while not finished.is_set():
            tidy(own, retention="3h")

    def reader():
        db, seen = fabricscope.connect(store.location), set()
        while not finished.is_set():
            by_period = f"""SELECT count(*), 2 * (1 + (max(ts_ns) - min(ts_ns)) // {10 * MINUTE}), max(ts_ns)
                            FROM queues GROUP BY device, ts_ns // {HOUR}"""
            rolled = f"""SELECT sum(samples), 1 + (max(last_ns) - min(first_ns)) // {10 * MINUTE}, max(last_ns)
                         FROM queue_rollups GROUP BY device, queue, start_ns"""
            for count, expected, newest in (*db.sql(by_period).fetchall(), *db.sql(rolled).fetchall()):
                assert count == expected
                seen.add(newest)
        return seen

    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(one) for one in (reader, keeper, keeper)]
        try:
            rows = pl.concat(pool.map(writer, "ab"))
        finally:
            finished.set()
        seen, *_ = [one.result() for one in others]
    assert len(seen) > 8
    tidy(store, retention="3h")
    assert_rolled_up(store, rows)
    assert store.time_range("queues")[0] == EPOCH + 7 * HOUR


def test_the_command_applies_a_configuration_file(store, tmp_path):
    rows = write(store, samples(range(120)), samples(range(120, 240)))
    (tmp_path / "config.yaml").write_text("pipeline: {retention: 1h, rollup_period: 2h}")
    done = cli("tidy", "--store", store.location, "--config", tmp_path / "config.yaml", "--format", "json")
    counts = {"files_split": 0, "files_merged": 0, "periods_rolled_up": 2, "rows_expired": 48, "rows_settled": 48}
    assert json.loads(done.stdout) == [{"table": "queues", **counts}]
    assert_rolled_up(store, rows, 2 * HOUR)
