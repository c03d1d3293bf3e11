"""What people paste from a host's shell, and counters that a port has several of."""

import pytest

from tests.readers.examples import nccl_test
from tests.readers.harness import SECOND, T0, event, read, write

AT = "me@gpu1:~$ date +%s\n1767225600\n"
SYSFS = "/sys/class/infiniband/mlx5_2/ports/1"
HEADER = "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong\n"


def pasted(tmp_path, text, **settings):
    return read(write(tmp_path, "session.txt", text), **settings)


def test_one_session_gives_every_tool_its_own_lines(tmp_path):
    result = pasted(
        tmp_path,
        f"{AT}me@gpu1:~$ ibstat\nCA 'mlx4_0'\n\tPort 1:\n\t\tState: Active\n\t\tPhysical state: LinkUp\n"
        "\t\tRate: 40 (FDR10)\n\tPort 2:\n\t\tState: Initializing\n\t\tRate: 10\n"
        "(base) me@gpu1:~$ sudo mlxlink -d mlx5_1 -c\n\nOperational Info\n----------------\n"
        "State    : \x1b[32mActive\x1b[0m\nSpeed    : IB-NDR\nWidth    : 2x\n\nEffective Physical Errors  : 7\n"
        "Raw Physical Errors Per Lane : 10,20\nme@gpu1:~$ ethtool -S eth0\nNIC statistics:\n  rx_crc_errors_phy: 3\n",
    )
    columns = ("port", "up", "speed_gbps", "fec_uncorrected", "fec_corrected", "rx_errors")
    assert sorted(result.rows("ports", *columns, device="gpu1", ts_ns=T0)) == [
        ("eth0", None, None, None, None, 3),
        ("mlx4_0:1", True, 40, None, None, None),
        ("mlx4_0:2", False, 10, None, None, None),
        ("mlx5_1:1", True, 200, 7, 30, None),
    ]
    assert result["rejects"].is_empty()


def test_pdsh_interleaves_hosts(tmp_path):
    lines = ("Infiniband device 'mlx5_0' port 1 status:", "\tstate:\t 4: ACTIVE", "\trate:\t {} Gb/sec (4X NDR)")
    text = "".join(f"{host}: {line.format(rate)}\n" for line in lines for host, rate in (("a", 400), ("b", 100)))
    assert pasted(tmp_path, AT + text).rows("ports", "device", "speed_gbps") == [("a", 400), ("b", 100)]


def test_mlxlink_in_a_loop_takes_the_echoed_adapter(tmp_path):
    blocks = "".join(f"== mlx5_{n} ==\nOperational Info\nSpeed   : {n}00G\nWidth   : 4x\n" for n in (1, 2))
    result = pasted(tmp_path, f"{AT}me@gpu1:~$ for d in $ALL; do echo == $d ==; mlxlink -d $d; done\n{blocks}")
    assert result.rows("ports", "port", "speed_gbps") == [("mlx5_1:1", 100), ("mlx5_2:1", 200)]


@pytest.mark.parametrize(
    "layout",
    [
        f"{SYSFS}/hw_counters/{{}}:{{}}",
        f"gpu1: {SYSFS}/hw_counters/{{}}: {{}}",
        "mlx5_2/ports/1/hw_counters/{} {}",
        f"==> {SYSFS}/hw_counters/{{}} <==\n{{}}\n",
        f"me@gpu1:{SYSFS}$ grep -r . hw_counters\nhw_counters/{{}}:{{}}",
        f"me@gpu1:{SYSFS}/hw_counters$ grep . *\n{{}}:{{}}",
    ],
)
def test_sysfs_files_however_they_were_printed(tmp_path, layout):
    lines = [layout.format(*pair) for pair in (("packet_seq_err", 5), ("local_ack_timeout_err", 2))]
    result = pasted(tmp_path, AT + "\n".join(lines))
    assert result.rows("ports", "device", "port", "retransmits") == [("gpu1", "mlx5_2:1", 7)]


def sweep(second, *counts, ending="## Summary: 9 nodes checked, 1 bad nodes found\n"):
    ports = "".join(
        f'Errors for 0xa1 "MF0;sw1:QM9700/U1"\n  GUID 0xa1 port ALL: [PortRcvErrors == {n}]\n'
        f"  GUID 0xa1 port 7: [PortRcvErrors == {n} (1.2K)]\n"
        for n in counts
    )
    return f"{T0 // SECOND + second}\n{ports}{ending}"


def test_a_port_that_a_whole_sweep_leaves_out_had_no_errors_and_a_full_counter_is_no_reading(tmp_path):
    result = pasted(tmp_path, sweep(0) + sweep(1, 1200) + sweep(2, 65535) + sweep(3, 65535))
    assert result.rows("ports", "device", "port", "rx_errors") == [("sw1", "7", n) for n in (0, 1200, 65535)]


def test_a_suppressed_counter_is_not_zero(tmp_path):
    hidden = sweep(0, ending="## Summary: 9 nodes checked\n## Suppressed: PortRcvErrors\n")
    assert pasted(tmp_path, hidden + sweep(1, 5)).rows("ports", "rx_errors") == [(5,)]


def test_perftest_in_its_units_with_both_hosts(tmp_path):
    result = pasted(
        tmp_path,
        "me@a:~$ ib_write_bw -d mlx5_0 -F b -s 65536 | tee out\n RDMA_Write Bidirectional BW Test\n"
        " #bytes  #iterations  BW peak[MB/sec]  BW average[MB/sec]  MsgRate[Mpps]\n"
        "Conflicting CPU frequency values detected: 800.0 != 2601.2\n 65536  5000  0.00  1000.00 \t 0.016\n"
        "me@a:~$ ib_send_lat 10.0.0.2\n Send Latency Test\n"
        " #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] 99% percentile[usec]\n"
        " 2  1000  1.10  2.05  1.11  1.12  1.19\n"
        "me@a:~$ ib_read_bw c\n RDMA_Read BW Test\n Completion with error at client\n",
    )
    assert result.rows("bandwidth_tests", "op", "hosts", "bus_gbps", "duration_ns", "error") == [
        ("rdma_write_both_ways", "a,b", pytest.approx(8.388608), None, None),
        ("rdma_send", "10.0.0.2,a", None, 1120, None),
        ("rdma_read", "a,c", None, None, "Completion with error at client"),
    ]


def test_telegraf_test_mode(tmp_path):
    text = "2026-01-01T00:00:00Z I! Loaded inputs: gnmi\n" * 30 + f"> if,source=s,name=p in_octets=5i {T0}\n"
    result = pasted(tmp_path, "$ telegraf --test\n" + text)
    assert (result.rows("ports", "rx_bytes"), result["rejects"].height) == ([(5,)], 0)


@pytest.mark.parametrize("lag", [0, 5])
@pytest.mark.parametrize("tagged", [False, True])
def test_mixed_launches_are_two_sound_runs_with_hosts_only_if_tagged(tmp_path, lag, tagged):
    lines = [
        (at + lag * n, f"[1,{n}]<stdout>:" * tagged + line)
        for n, host in enumerate("ab")
        for at, line in enumerate(nccl_test([host] * 2, 10 + n).splitlines(keepends=True))
    ]
    result = pasted(tmp_path, "".join(line for _, line in sorted(lines, key=lambda pair: pair[0])))
    assert sorted(result.rows("bandwidth_tests", "bus_gbps", "hosts", "n_ranks", "error", "op", bytes=2048)) == [
        (80, "a" if tagged else None, 2, None, "all_reduce"),
        (88, "b" if tagged else None, 2, None, "all_reduce"),
    ]


def test_a_run_after_one_that_died_is_not_mixed_with_it(tmp_path):
    result = pasted(tmp_path, nccl_test(["a"], ending="") + nccl_test(["b"]))
    assert result.rows("bandwidth_tests", "hosts", "error", bytes=1024) == [
        ("a", "the run stopped before its end"),
        ("b", None),
    ]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            f"{HEADER} 8 2 float sum -1a:1:2 [0] NCCL INFO x\nb:1:2 NCCL INFO y\n 9.0 1.00 2.00 0 9.0 1.00 3.00 0\n",
            None,
        ),
        (" 8  2  float  sum  -1  9.0  1.00  2.00  0  9.0  1.00  3.00  0\n", None),
        (f"{HEADER} 8 2 float sum -1 9.0 1.00 2.00 0 9.0 1.00 3.00 64\n", "some values were wrong"),
    ],
)
def test_a_pasted_or_broken_row(tmp_path, text, error):
    assert pasted(tmp_path, text).rows("bandwidth_tests", "bytes", "bus_gbps", "error") == [(8, 16, error)]


def test_gloo_calls_are_matched_by_order(tmp_path):
    for rank in (0, 1):
        args = {"Input Dims": [[10]], "Input type": ["float"]}
        calls = [
            {"ph": "X", "cat": "user_annotation", "name": "gloo:all_reduce", "ts": n * 10**5, "args": args}
            | {"dur": 1000 + 4000 * rank * n}
            for n in range(4)
        ]
        trace = {"distributedInfo": {"rank": rank, "world_size": 2}, "baseTimeNanoseconds": T0, "traceEvents": calls}
        write(tmp_path, f"{rank}.json", trace)
    rows = read(tmp_path).rows("collectives", "seq", "rank", "bytes", op="all_reduce")
    assert sorted(rows) == [(seq, rank, 40) for seq in range(4) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("polls", "sums"),
    [
        ([{0: 0, 1: 17}, {0: 0, 1: 17}, {0: 2, 1: 20}], [17, 17, 22]),
        ([{0: 5}, {0: 5}, {0: 5, 1: 900}, {1: 903}], [5, 5, 5, 8]),
    ],
    ids=["together", "one turns up late"],
)
def test_the_phys_of_a_port_are_summed_once_a_poll(tmp_path, polls, sums):
    path = "/interfaces/interface/ethernet/phys/phy/ingress/fec/state/uncorrected-codewords"
    events = [
        event({path: count}, T0 + 5 * n * SECOND + phy * 10**6, interface_name="Ethernet1", phy_index=str(phy))
        for n, poll in enumerate(polls)
        for phy, count in poll.items()
    ]
    assert read(write(tmp_path, "events", events))["ports"]["fec_uncorrected"].to_list() == sums
