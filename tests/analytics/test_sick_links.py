"""Links that are up and sick, at quick polls and slow ones."""

import polars as pl
import pytest

from fabricscope.model.tables import LINKS, PORTS, PRIORITIES
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH, PEERS, STORM, analysis, queues, raised

SOUND = {"gbps": 40, "fec_corrected": 50, "retransmits": 0, "rx_errors": 0, "link_transitions": 0, "rx_discards": 0}
ANY_POLL = pytest.mark.parametrize("every", [3, 60])
UPLINK = ("leaf1:p3", "spine0:p2")


def ports(odd, every, seconds=420):
    """`odd(second, port)` gives the rates, a second, that differ from a sound port's."""
    rates = pl.DataFrame(
        [
            {"second": second, "name": port} | SOUND | (odd(second, port) or {})
            for second in range(seconds + 1)
            for port in PEERS
        ],
        infer_schema_length=None,
    )
    totals = rates.with_columns(pl.col(*SOUND).cum_sum().over("name")).filter(pl.col("second") % every == 0)
    sent, (device, port) = pl.col("gbps") * SECOND // 8, (pl.col("name").str.split(":").list[n] for n in (0, 1))
    named = {"ts_ns": EPOCH + pl.col("second") * SECOND, "device": device, "port": port}
    return PORTS.complete(totals.with_columns(**named, up=True, speed_gbps=100, rx_bytes=sent, tx_bytes=sent))


@ANY_POLL
@pytest.mark.parametrize(
    ("corrected", "count"),
    [
        (lambda t: int(100 * 1.025**t), 1),
        (lambda t: 10_000_000, 1),
        (lambda t: 1_000_000, 0),
        (lambda t: 10**8 if t == 200 else 100, 0),
        (lambda t: 1 + 50 * (t > 200), 0),
    ],
    ids=["creeps", "nearly spent", "steady", "one burst", "rises to little"],
)
def test_corrected_errors(corrected, count, every):
    rows = ports(lambda t, port: port == "spine0:p2" and {"fec_corrected": corrected(t)}, every)
    assert raised(ports=rows) == [("degrading_link", "spine0:p2")] * count


def test_a_link_that_degrades_and_then_loses_frames_is_one_incident():
    def odd(t, port):
        return port == "spine0:p2" and t > 60 and {"fec_corrected": 10**6, "rx_errors": 100 * (t > 120)}

    assert raised(ports=ports(odd, 10, 180)) == [("corruption", "spine0:p2")]


@ANY_POLL
@pytest.mark.parametrize(
    ("resent", "expected"),
    [
        (lambda t, host: 5000 * (host == 2) + 300 * (host == 4), ["host2:p1"]),
        (lambda t, host: 5000, ["untraced"]),
        (lambda t, host: 50_000 * (t == 100), []),
        (lambda t, host: 20, []),
    ],
    ids=["one NIC and its peer", "everyone", "one burst", "a few"],
)
def test_retransmits(resent, expected, every):
    rows = ports(lambda t, port: port[:4] == "host" and {"retransmits": resent(t, int(port[4]))}, every, 240)
    assert raised(ports=rows) == [("degrading_link", root) for root in expected]


def test_retransmits_are_the_symptom_of_a_link_that_loses_frames():
    sick = {"spine0:p2": {"rx_errors": 5000}, "host2:p1": {"retransmits": 5000}}
    assert raised(ports=ports(lambda t, port: t > 60 and sick.get(port), 10, 240)) == [("corruption", "spine0:p2")]


def test_a_burst_of_errors_does_not_explain_retransmits_that_outlast_it():
    def odd(t, port):
        return t > 60 and {"spine0:p2": {"rx_errors": 5000 * (t < 70)}, "host2:p1": {"retransmits": 5000}}.get(port)

    assert sorted(raised(ports=ports(odd, 10, 240))) == [("corruption", "spine0:p2"), ("degrading_link", "host2:p1")]


@ANY_POLL
@pytest.mark.parametrize(
    ("idle", "taking_over", "since", "count"),
    [
        (UPLINK, ("leaf1:p4", "spine1:p2"), 180, 1),
        (UPLINK, ("leaf1:p4", "spine1:p2"), 0, 0),
        (UPLINK, (), 180, 0),
        ([p for p in PEERS if "spine0" in p + PEERS[p]], [p for p in PEERS if "spine1" in p + PEERS[p]], 180, 0),
    ],
    ids=["routing left it", "never used", "its flows ended", "a drained spine"],
)
def test_an_idle_link(idle, taking_over, since, count, every):
    loads = dict.fromkeys(idle, 0) | dict.fromkeys(taking_over, 80)
    rows = ports(lambda t, port: t > since and port in loads and {"gbps": loads[port]}, every, 480)
    assert raised(ports=rows) == [("idle_link", "leaf1:p3")] * count


@pytest.mark.parametrize(
    ("loads", "count"),
    [([20] * 7, 1), ([20] * 6 + [90], 1), ([80, 20, 20, 40, 10, 20, 60], 0), ([20, -20] * 3 + [20], 0)],
    ids=["even", "but for a border link", "hashed", "hashed, with some flows only coming in"],
)
def test_a_link_that_falls_idle_is_a_fault_only_where_traffic_is_spread_evenly(loads, count):
    cables = [("leaf1", f"up{n}", f"spine{n + 2}", "p1") for n in range(8)]
    cabled = LINKS.complete(
        pl.DataFrame(cables, ["a_device", "a_port", "b_device", "b_port"], orient="row").with_columns(speed_gbps=100)
    )
    rows = [
        {"ts_ns": EPOCH + second * SECOND, "device": "leaf1", "port": f"up{n}", "up": True}
        | {"rx_bytes": 0, "tx_bytes": 0}
        | {"tx_bytes" if gbps > 0 else "rx_bytes": abs(gbps) * min(second, 999 if n else 150) * SECOND // 8}
        for second in range(0, 300, 15)
        for n, gbps in enumerate([20, *loads])
    ]
    found = raised(cabled=False, links=cabled, ports=PORTS.complete(pl.DataFrame(rows)))
    assert found == [("idle_link", "leaf1:up0")] * count


def test_a_link_that_is_down_does_not_lower_its_usual_corrections():
    rows = ports(lambda t, port: port in UPLINK and {"fec_corrected": 1 if 60 < t <= 750 else 500_000}, 15, 900)
    second = (pl.col("ts_ns") - EPOCH) // SECOND
    down = pl.format("{}:{}", "device", "port").is_in(UPLINK) & second.is_between(61, 750)
    assert raised(ports=rows.with_columns(up=~down)) == [("link_down", "spine0:p2")]


def test_one_burst_of_retransmits_before_a_silence_is_no_fault():
    def odd(t, port):
        return port == "host2:p1" and {"retransmits": 9000 * (t == 100), "gbps": 40 * (t <= 105)}

    assert raised(ports=ports(odd, 15, 240)) == []


@ANY_POLL
@pytest.mark.parametrize(("bouncing", "root"), [(UPLINK, "spine0:p2"), ([f"leaf{n}:p3" for n in range(3)], "spine0")])
def test_a_bounce_between_polls(bouncing, root, every):
    rows = ports(lambda t, port: t == 100 and port in bouncing and {"link_transitions": 2}, every, 180)
    assert raised(ports=rows) == [("link_flap", root)]


def priorities(odd, samples=40):
    rows = [
        {"ts_ns": EPOCH + n * SECOND, "device": port[:5], "port": port[6:], "queue": queue}
        | {"stormed": False, "watchdog_storms": 9, "ingress_drops": 700}
        | (odd(n, port, queue) or {})
        for n in range(samples)
        for port in PEERS
        for queue in (0, 3)
        if port.startswith("leaf")
    ]
    return PRIORITIES.complete(pl.DataFrame(rows))


@pytest.mark.parametrize(("queue", "expected"), [(3, [("lossless_drop", "leaf1:p2")]), (0, [])])
def test_only_a_lossless_priority_may_not_drop_on_ingress(queue, expected):
    rows = priorities(lambda n, *where: where == ("leaf1:p2", queue) and {"ingress_drops": 50 * n})
    assert raised(priorities=rows) == expected


@pytest.mark.parametrize(("resent", "expected"), [(5000, [("lossless_drop", "leaf1:p1")]), (0, [])])
def test_discards_at_a_pausing_port_are_drops_only_if_packets_are_sent_again(resent, expected):
    sick = {"leaf1:p1": {"rx_discards": 5000}, "host0:p1": {"retransmits": resent}}
    pausing = queues({"host2:p1": {"paused": 0.001}}, range(10, 40))
    assert raised(ports=ports(lambda t, port: t >= 10 and sick.get(port), 1, 39), queues=pausing) == expected


def test_priorities_that_are_no_longer_polled_are_no_gap():
    assert raised(priorities=priorities(lambda *_: None), queues=queues(samples=8, every=15 * SECOND)) == []


@pytest.mark.parametrize("counted", [False, True], ids=["alone", "with pause counters"])
def test_the_watchdog_names_the_neighbour_until_it_restores_the_queue(counted):
    rows = priorities(lambda n, *where: where == ("leaf0:p1", 3) and {"stormed": 10 <= n < 20})
    (storm,) = analysis(priorities=rows, **{"queues": queues(STORM)} if counted else {}).incidents
    assert (storm.kind, str(storm.root), storm.severity, storm.state) == ("pause_storm", "host0:p1", "page", "resolved")
