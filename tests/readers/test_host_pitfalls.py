"""What people ran into with host and job telemetry, each from the file to the rates or the diagnosis."""

import polars as pl
import pytest

from fabricscope.analytics.bandwidth_tests import review_bandwidth_tests
from fabricscope.model.errors import InputError
from tests.environment import samples
from tests.readers.diagnosis import LINKS, diagnose, raised, stored
from tests.readers.examples import inspector, nccl_test, recorder, recorder_entry
from tests.readers.harness import SNAPSHOT, T0, read, write

GB = 10**9


def ethtool_loop(host, counters, seconds=20):
    pages = (
        f"{1767225600 + t}\nNIC statistics:\n" + "".join(f"  {name}: {value}\n" for name, value in counters(t).items())
        for t in range(seconds)
    )
    return f"root@{host}:~# ethtool -S p1\n" + "".join(pages)


def test_the_rank_with_the_shortest_time_came_last_and_the_network_is_not_blamed(tmp_path):
    for rank in range(4):
        late_us = 100_000 * (rank == 2)
        starts = (T0 // 1000 + seq * 200_000 + late_us for seq in range(60))
        records = [inspector(rank, seq, 105_000 - late_us, n_ranks=4, start_us=at) for seq, at in enumerate(starts)]
        write(tmp_path, f"{rank}.log", records)
    analysis = diagnose(tmp_path)
    assert [(one.kind, list(one.root.ranks)) for one in raised(analysis)] == [("straggler", [2])]
    assert raised(analysis)[0].layer != "fabric"
    assert analysis.tails.select("p50_ns", "transfer_p50_ns").row(0) == (105_000_000, 5_000_000)


def test_a_rare_spike_shows_in_the_maximum(tmp_path):
    for rank in range(2):
        write(tmp_path, f"{rank}.log", [inspector(rank, seq, 210_000 if seq == 77 else 900) for seq in range(300)])
    assert diagnose(tmp_path).tails.select("n", "p99_ns", "max_ns").row(0) == (600, 900_000, 210_000_000)


def test_lost_records_are_counted_and_the_rest_joined_by_sequence_number(tmp_path):
    write(tmp_path, "0.log", [inspector(0, seq, 1000 + seq) for seq in range(100)])
    write(tmp_path, "1.log", [inspector(1, seq, 1000 + seq) for seq in range(99, 0, -2)])
    result = read(tmp_path)
    assert "75.0% of the collectives, and 50.0% on rank 1" in result.notes
    assert result["collectives"].group_by("seq").agg(pl.n_unique("duration_ns"))["duration_ns"].max() == 1


def test_traffic_in_the_wrong_priority_is_pointed_out(tmp_path):
    def counters(t):
        return {"tx_prio0_bytes": t * 20 * GB, "tx_prio3_bytes": 0, "rx_prio3_pause": 0}

    assert (
        "host0:p1 sends nothing on a priority that has PFC"
        in read(write(tmp_path, "a", ethtool_loop("host0", counters))).notes
    )
    right = ethtool_loop("host0", lambda t: counters(t) | {"tx_prio3_bytes": t * 20 * GB})
    assert "sends nothing" not in read(write(tmp_path, "a", right)).notes


def test_link_level_pause_is_measured_from_differences_and_by_side(tmp_path):
    def counters(t):
        return {
            "rx_global_pause": 132_000_000,
            "rx_global_pause_duration": 9 * 10**9,
            "tx_global_pause_duration": t * 217_000,
        }

    rates = (
        stored(tmp_path, write(tmp_path, "a", ethtool_loop("host0", counters))).read("queues").drop_nulls("interval_ns")
    )
    assert set(rates.select("queue", "paused_fraction", pl.col("pausing_fraction").round(3)).rows()) == {
        (255, 0, 0.217)
    }


def test_the_host_that_sends_pause_is_the_root_and_the_one_that_receives_it_is_not(tmp_path):
    write(tmp_path, "links.csv", LINKS)
    for host, side, other in (("host0", "tx", "rx"), ("host1", "rx", "tx")):

        def counters(t, side=side, other=other):
            return {f"{side}_prio3_pause_duration": max(0, t - 8) * 10**6, f"{other}_prio3_pause_duration": 0}

        write(tmp_path, host, ethtool_loop(host, counters))
    first = raised(diagnose(tmp_path))[0]
    assert (first.kind, first.root.device) == ("pause_storm", "host0")


def sysfs(folder, **counters):
    for name, value in counters.items():
        write(
            folder, f"mlx5_0/ports/1/{'counters' if name.startswith('port_') else 'hw_counters'}/{name}", f"{value}\n"
        )
    write(folder, "mlx5_0/ports/1/rate", "100 Gb/sec (1X NDR)\n")
    return folder


def test_loss_that_no_drop_counter_shows(tmp_path):
    for t in range(2):
        losses = {"out_of_sequence": 100 * t, "packet_seq_err": 20 * t, "local_ack_timeout_err": 3 * t}
        sysfs(tmp_path / "in" / str(1767225600 + t), port_xmit_discards=0, port_rcv_errors="N/A (no PMA)", **losses)
    last = stored(tmp_path, tmp_path / "in", device="gpu1").read("ports").sort("ts_ns").row(-1, named=True)
    assert (last["discards"], last["retransmits_per_s"], last["errors"]) == (0, 123, None)


def test_infiniband_words_become_bytes_exactly_once(tmp_path):
    labels = '{device="mlx5_0",port="1"}'
    for source in (
        sysfs(tmp_path / "sysfs", port_xmit_data=1000),
        write(tmp_path, "node", f"node_infiniband_port_data_transmitted_bytes_total{labels} 4000\n"),
        write(tmp_path, "rdma", f"rdma_port_xmit_data_total{labels} 1000\n"),
        write(tmp_path, "telegraf", f"infiniband,host=sw,device=mlx5_0,port=1 port_xmit_data=1000i {T0}\n"),
    ):
        assert read(source, **SNAPSHOT).one("ports", "device", "port", "tx_bytes") == ("sw", "mlx5_0:1", 4000)


def test_a_counter_stuck_at_its_ceiling_is_unknown_and_not_quiet(tmp_path):
    for t in range(3):
        sysfs(tmp_path / str(1767225600 + t), port_xmit_wait=2**32 - 1)
    assert read(tmp_path, device="gpu1")["ports"]["xmit_wait"].to_list() == [2**32 - 1, None, None]


@pytest.mark.parametrize("prefix", ["2026-01-01T09:00:00.123456789+09:00 ", "[1,0]<stdout>:", " 0: "])
def test_benchmark_lines_may_have_prefixes(tmp_path, prefix):
    lines = nccl_test(["a"], busbw=0).splitlines(keepends=True)
    lines.insert(5, "a:1:1 [0] NCCL INFO Connected all rings\n")
    result = read(write(tmp_path, "log", "".join(prefix + line for line in lines)))
    assert result.rows("bandwidth_tests", "bytes", "duration_ns", "bus_gbps", "error") == [
        (n, 1_800_000, 0, None) for n in (1024, 2048)
    ]
    assert result.report.skipped.total() == 1


def test_a_benchmark_with_no_rows_fails_loudly(tmp_path):
    with pytest.raises(InputError, match="no rows were read"):
        read(write(tmp_path, "log", "a:1:1 [0] NCCL INFO Bootstrap\n"))
    result = read(write(tmp_path, "log", nccl_test(["a", "b"]).partition("  1024")[0]))
    assert result.one("bandwidth_tests", "bytes", "error") == (None, "the run stopped before its end")


def test_the_rank_that_left_no_dump_is_the_suspect(tmp_path):
    for rank in (0, 1, 3):
        write(tmp_path, f"rank_{rank}.json", recorder(recorder_entry(7)))
    analysis = diagnose(tmp_path)
    assert [(one.kind, list(one.root.ranks)) for one in raised(analysis)] == [("hang", [2])]
    assert any("no dump from rank 2" in note for note in analysis.notes)


def test_the_host_common_to_the_slow_groups_is_named(tmp_path):
    for a, b in ((a, b) for a in "abcdef" for b in "abcdef" if a < b):
        write(tmp_path, f"{a}{b}.log", nccl_test([a, b], busbw=20 if "c" in (a, b) else 40))
    # Larger groups are slower by nature, and are only compared with each other.
    write(tmp_path, "large.log", nccl_test(list("abdef"), busbw=10))
    report = review_bandwidth_tests(read(tmp_path)["bandwidth_tests"])
    assert (report.runs, report.compared, len(report.slow), report.suspects, report.failed) == (16, 15, 5, ["c"], [])
    assert (report.slow[0].bus_gbps, report.slow[0].usual_gbps) == (160, 320)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("flight_recorder/lock_gil_1st", [("hang", [9, 14])]), ("kineto/hta_2_of_128_ranks", [])],
)
def test_real_jobs(name, expected):
    assert [(one.kind, list(one.root.ranks)) for one in raised(diagnose(samples(f"host/{name}")))] == expected
