"""Each flaw of collection, alone."""

import polars as pl

from fabricscope.model.units import MS, SECOND
from tests.synth.runs import run

KEYS = ["ts_ns", "device", "port", "queue"]


def queues(name="healthy", seconds=20, **telemetry):
    return run(name, duration_ns=seconds * SECOND, telemetry=telemetry)[1]["queues"]


def test_sonic_polls_each_signal_at_its_own_pace_and_has_no_pause_duration():
    rows = queues(seconds=60, profile="sonic").filter(device="leaf0", port="p1")
    counted = rows.select("pfc_rx_frames", "tx_bytes", "peak_bytes", "pfc_rx_pause_ns").count().row(0)
    assert counted == (61, 7, 2, 0)


def test_loss_duplicates_and_reordering_change_no_value():
    ideal = queues()
    lossy = queues(loss=0.2)
    assert 0.7 < lossy.height / ideal.height < 0.9
    assert lossy.join(ideal, on=ideal.columns, how="anti", nulls_equal=True).is_empty()
    doubled = queues(duplicates=0.2)
    assert doubled.height > ideal.height
    assert doubled.unique().sort(KEYS).equals(ideal.sort(KEYS))
    shuffled = queues(reordering=0.2)
    assert not shuffled["ts_ns"].is_sorted()
    assert shuffled.sort(KEYS).equals(ideal.sort(KEYS))


def test_each_device_keeps_its_own_clock_offset():
    offsets = queues(clock_skew="50ms").select("device", offset=(pl.col("ts_ns") + 50 * MS) % SECOND).unique()
    assert offsets.height == offsets["device"].n_unique() == offsets["offset"].n_unique()
    assert offsets["offset"].max() <= 100 * MS


def test_a_reset_clears_one_device_and_counts_on_from_zero():
    rows = queues("quiet_counter_reset")
    fell = rows.filter(pl.col("tx_bytes").diff().over("device", "port") < 0)
    assert fell["device"].n_unique() == fell["ts_ns"].n_unique() == 1
    assert rows["tx_bytes"].min() == 0


def test_a_late_batch_comes_out_of_order_and_twice():
    rows = queues("quiet_late_batch", seconds=24)
    assert not rows["ts_ns"].is_sorted()
    assert rows.filter(rows.is_duplicated())["device"].n_unique() == 1
    assert rows.unique().height == queues(seconds=24).height
