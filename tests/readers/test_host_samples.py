"""Public samples of host and job formats, against values that were worked out from them without these readers."""

import json
import statistics

import numpy as np
import polars as pl
import pytest

from fabricscope.analytics.bandwidth_tests import review_bandwidth_tests
from fabricscope.ingest.readers.formats import nccl_tests, prometheus
from fabricscope.model.errors import InputError
from tests.environment import samples
from tests.readers.harness import SNAPSHOT, leaf, leaves, opened, read


def path(name):
    return samples(f"host/{name}")


def sample(name, **settings):
    result = read(path(name), **settings)
    assert result["rejects"].is_empty()
    return result


def quantiles_us(rows):
    return pytest.approx(list(np.quantile(rows["duration_ns"] / 1000, [0.5, 0.99])), abs=0.006)


def instances(rows):
    return sorted(rows.partition_by("communicator", "op", "seq"), key=lambda each: each["start_ns"].min())


def test_kineto_eight_ranks():
    rows = sample("kineto/param_dlrm_8rank")["collectives"]
    expected = [
        ("all_to_all", 6144 * 4, 3412.5, 7529.79, 10, 7635, 7624, 7),
        ("all_to_all", 24 * 8, 1023.0, 1104.64, 8, 1108, 1101, 7),
        ("all_to_all", 384 * 4, 173.5, 175.93, 7, 176, 168, 7),
        ("all_to_all", 3392 * 4, 131.5, 132.93, 7, 133, 125, 7),
        ("all_reduce", 394241 * 4, 205.5, 305.88, 86, 307, 223, 7),
        ("all_to_all", 6144 * 4, 475.5, 544.79, 10, 545, 534, 5),
        ("all_reduce", 112 * 4, 586.5, 602.0, 20, 602, 584, 5),
        ("all_reduce", 226960 * 4, 897.0, 949.9, 69, 952, 885, 4),
    ]
    for each, (op, size, p50, p99, least, most, skew, last) in zip(instances(rows), expected, strict=True):
        starts, durations = each["start_ns"] // 1000, each["duration_ns"] // 1000
        assert (each.height, set(each["op"]), set(each["n_ranks"])) == (8, {op}, {8})
        assert size in each["bytes"]
        assert quantiles_us(each) == [p50, p99]
        assert (durations.min(), durations.max(), starts.max() - starts.min()) == (least, most, skew)
        assert each["rank"][starts.arg_max()] == each["rank"][durations.arg_min()] == last
        assert np.ptp((starts + durations).to_numpy()) <= 7
    assert quantiles_us(rows.filter(op="all_to_all")) == [266.5, 7048.83]
    assert quantiles_us(rows.filter(op="all_reduce")) == [387.5, 945.1]
    for op, nearest_rank in (("all_to_all", [176, 7635]), ("all_reduce", [307, 952])):
        microseconds = rows.filter(op=op)["duration_ns"] // 1000
        assert np.quantile(microseconds, [0.5, 0.99], method="inverted_cdf").tolist() == nearest_rank
    totals = rows.group_by("rank").agg(pl.sum("duration_ns") // 1000).sort("rank")["duration_ns"]
    assert totals.to_list() == [5798, 11336, 3492, 9774, 6587, 6251, 3558, 1746]


def test_kineto_sampled_events_are_not_matched_by_order():
    result = sample("kineto/hta_2_of_128_ranks")
    rows = result["collectives"]
    for rank, total in enumerate((396199, 379053)):
        own = rows.filter(rank=rank)
        assert dict(own["op"].value_counts().rows()) == {"all_to_all": 4, "all_reduce": 4, "all_gather": 2}
        assert own["duration_ns"].sum() == total * 1000
    assert quantiles_us(rows) == [40502.5, 86411.64]
    pairs = [each.sort("rank") for each in instances(rows) if each.height == 2]
    durations = [tuple(pair["duration_ns"] // 1000) for pair in pairs]
    assert durations == [(62783, 57924), (11727, 8370), (42496, 42744), (36158, 13838), (63644, 62163)]
    assert all(pair["start_ns"].is_sorted() for pair in pairs)
    assert "2 of 128 ranks" in result.notes


def test_kineto_with_collective_args():
    rows = sample("kineto/hta_collective_args")["collectives"]
    assert rows.height == 21
    assert rows.sort("start_ns").select("start_ns", "duration_ns").row(0) == (1716423322423385774, 30975)
    for op, size, p50, p99 in [
        ("all_reduce", 2049000 * 4, 3306.963, 5939.663),
        ("all_reduce", 2431040 * 4, 2028.293, 2127.358),
        ("all_reduce", 6563840 * 4, 2621.533, 5744.163),
        ("all_reduce", 6637568 * 4, 2417.184, 2632.279),
        ("all_reduce", 7875584 * 4, 2673.916, 5916.842),
        ("broadcast", 53 * 8, 7.775, 7.901),
        ("broadcast", 53120 * 4, 30.848, 30.972),
    ]:
        own = rows.filter(op=op, bytes=size)
        assert (own.height, quantiles_us(own)) == (3, [p50, p99])


def test_flight_recorder_hang():
    result = sample("flight_recorder/lock_gil_1st")
    rows = result["collectives"]
    assert [rows.filter(rank=rank).height for rank in range(16)] == [11] * 8 + [9, 0, 9, 9, 9, 9, 0, 9]
    assert rows["duration_ns"].count() == 0
    stuck = rows.filter(communicator="72", op="all_to_all", seq=45265)
    assert (set(range(8, 16)) - set(stuck["rank"]), set(stuck["n_ranks"])) == ({9, 14}, {8})
    # Rank 8 had completed 45264 and enqueued up to 45267.
    assert sorted(rows.filter(communicator="72", rank=8)["seq"]) == [45265, 45266, 45267]
    assert sorted(result["placement"]["rank"]) == list(range(16))
    assert "group 72 waits in all_to_all #45,265 for ranks 9, 14" in result.notes


def runs(file):
    return list(nccl_tests.parse(*opened(file)))


@pytest.mark.parametrize(
    ("name", "op", "ranks", "rows", "largest", "averages"),
    [
        ("old_layout/nccl_allreduce.log", "all_reduce", 8, 34, (8589934592, 63896, 134.44, 235.26), [68.4048]),
        ("old_layout/nccl_alltoall.log", "all_to_all", 8, 34, (8589934592, 33508, 256.36, 224.31), [58.6481]),
        (
            "new_layout/nccl_N10_G8.log",
            "all_reduce",
            80,
            50,
            (17179869184, 105854, 162.30, 320.54),
            [265.631, 218.677, 216.683, 47.1472, 15.1671],
        ),
    ],
)
def test_nccl_tests_layouts(name, op, ranks, rows, largest, averages):
    result, parsed = sample(f"nccl_tests/{name}"), runs(path(f"nccl_tests/{name}"))
    assert result["bandwidth_tests"].height == rows
    assert tuple(map(float, parsed[0].results[-1][1:5])) == largest
    assert [run.average for run in parsed] == averages
    stored = result.one("bandwidth_tests", "n_ranks", "duration_ns", "bus_gbps", "error", op=op, bytes=largest[0])
    assert stored == (ranks, largest[1] * 1000, pytest.approx(largest[3] * 8), None)


def test_nccl_tests_pairs():
    folder = path("nccl_tests/pairwise_17_nodes")
    tests = sample("nccl_tests/pairwise_17_nodes")["bandwidth_tests"]
    assert tests["bytes"].count() == 2650
    averages = sorted(run.average for file in folder.iterdir() for run in runs(file)[:1] if run.average)
    assert (len(averages), statistics.median(averages)) == (134, pytest.approx(13.4704, abs=1e-4))
    assert [round(averages[n], 2) for n in (0, 7, 8)] == [4.96, 5.76, 13.29]
    slowest = tests.filter(hosts="cnode2-004,cnode2-009", op="send_recv", bytes=17179869184)
    assert slowest["duration_ns"].item() == 18 * 10**9

    def pairs(found, op):
        return {"-".join(host[-3:] for host in run.hosts) for run in found if run.op == op}

    report = review_bandwidth_tests(tests)
    slow = {"002-006", "013-016", "004-009", "013-017", "004-006", "002-003", "011-012", "001-004"}
    assert pairs(report.slow, "all_to_all") == slow
    assert sum("004" in pair for pair in slow) == 3
    assert (report.suspects, "No one host" in report.summary) == ([], True)
    assert pairs(report.failed, "all_to_all") == {"005-016", "007-016"}
    assert all("Test NCCL failure" in run.error for run in report.failed if run.op == "all_to_all")
    assert pairs(report.failed, "send_recv") == {"002-008", "003-008", "008-009"}


def test_nccl_inspector():
    name = "nccl_inspector/readme_examples_v4.0.log"
    result = sample(name)
    reduce, scatter = (result.one("collectives", op=op) for op in ("all_reduce", "reduce_scatter"))
    assert (reduce["n_ranks"], reduce["bytes"], reduce["duration_ns"], reduce["start_ns"]) == (
        8,
        17179869184,
        61974000,
        None,
    )
    assert (scatter["bytes"], scatter["duration_ns"], scatter["start_ns"]) == (
        2147483648 * 8,
        41057000,
        1752867229235181000,
    )
    for row, factor, algbw, busbw in (
        (reduce, 14 / 8, 277.210914, 485.119099),
        (scatter, 7 / 8, 418.439467, 366.134533),
    ):
        speed = row["bytes"] / row["duration_ns"]
        assert (speed, speed * factor) == pytest.approx((algbw, busbw))
    assert "coll_timing_source" not in json.loads(path(name).read_text().splitlines()[0])["coll_perf"]


def test_nccl_inspector_means_give_no_tails():
    file = path("nccl_inspector/readme_examples_v5.1.prom")
    parsed = [prometheus.parse_line(line) for line in file.read_text().splitlines()]
    assert (len(parsed), parsed[0][2], parsed[1][2]) == (4, "678.263", "9498.47")
    assert (parsed[0][1]["comm_name"], parsed[0][1]["message_size"]) == ("DP Group 0", "4-5GB")
    with pytest.raises(InputError, match="give no tail"):
        read(file)


def test_ethtool():
    name, settings = "ethtool/mlx5_core.txt", SNAPSHOT | {"interface": "eth0"}
    result, every = sample(name, **settings), leaves(path(name), **settings)
    # Less the two that count only what went through the kernel.
    assert len(every) == 751 - 2
    assert result.one("ports", "tx_bytes") == 2662454044895
    assert leaf(every, "/rx_prio0_bytes") == "2202570777997"
    assert result.one("queues", "pfc_rx_frames", queue=255) == 0
    assert result.one("queues", "pfc_rx_frames", "tx_bytes", queue=3) == (None, 0)
    assert not [name for *_, name, _ in every if "storm" in name]


def test_infiniband_sysfs():
    columns = ("port", "up", "tx_bytes", "xmit_wait", "speed_gbps", "cnp_sent")
    row = sample("ib_sysfs/gpud_h100", **SNAPSHOT).one("ports", *columns)
    assert row == ("mlx5_0:1", True, 921770677727356, 2489603687, 400, None)
    assert leaf(leaves(path("ib_sysfs/gpud_h100")), "lifespan") == "12"
    every = leaves(path("ib_sysfs/procfs"))
    names = ("local_ack_timeout_err", "/packet_seq_err", "roce_adp_retrans", "out_of_sequence")
    assert [leaf(every, name) for name in names] == ["131", "1", "99", "1"]
    loss = 131 + 1 + 99 + 1
    assert sample("ib_sysfs/procfs/mlx5_0", **SNAPSHOT).one("ports", "tx_bytes", "retransmits") == (
        11523046035392,
        loss,
    )


def test_node_exporter():
    name = "node_exporter/infiniband.prom"
    assert sample(name, **SNAPSHOT)["ports"]["port"].sort().to_list() == ["i40iw0:1", "mlx4_0:1", "mlx4_0:2"]
    row = sample(name, **SNAPSHOT).one("ports", "tx_bytes", "xmit_wait", "speed_gbps", port="mlx4_0:1")
    assert row == (14933760, 4294967295, 40)
