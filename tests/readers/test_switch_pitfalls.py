"""Ways in which switch telemetry has been reported to misbehave, each from the file to the rates or the diagnosis."""

import random

import polars as pl
import pytest

from fabricscope.model.errors import InputError
from tests.readers.diagnosis import LINKS, diagnose, queue_events, raised, stored
from tests.readers.examples import counters_db
from tests.readers.harness import SECOND, SNAPSHOT, T0, event, octets, read, ruled, write

GB = 10**9


def tx_gbps(tmp_path, events, **settings):
    return (
        stored(tmp_path, write(tmp_path, "events", events), **settings).read("ports").sort("ts_ns")["tx_gbps"].to_list()
    )


def each_second(*values):
    return [octets(value, T0 + n * SECOND) for n, value in enumerate(values)]


def test_negative_and_cleared_counters(tmp_path):
    table = "Last cached time was 2026-01-01\n" + ruled("Port Rx|PFC3|PFC4", "Ethernet0|-584,110|7")
    result = read(write(tmp_path, "show", table), **SNAPSHOT)
    assert result.rows("queues", "queue", "pfc_rx_frames") == [(4, 7)]
    assert ("negative" in result.one("rejects", "reason"), "were cleared" in result.notes) == (True, True)
    assert tx_gbps(tmp_path, each_second(5 * GB, 6 * GB, 0, GB)) == [None, 8, None, 8]


def test_scientific_notation_is_a_number_and_its_rounding_is_no_reset(tmp_path):
    assert tx_gbps(tmp_path, each_second("155305486863084", "1.5530548686308e+14", "1.5530648686308e+14")) == [
        None,
        0,
        pytest.approx(8),
    ]


def test_garbage_after_a_cold_start_gives_no_rate(tmp_path):
    assert tx_gbps(tmp_path, each_second(7 * 10**15, 9 * 10**15, 9 * 10**15 + GB)) == [None, None, 8]


def test_not_available_is_not_zero_and_object_ids_are_resolved_afresh(tmp_path):
    dumps = [counters_db("N/A"), counters_db(str(500 * GB), "oid:0x2"), counters_db(str(501 * GB), "oid:0x3")]
    dumps[0]["COUNTERS_PORT_NAME_MAP"]["Ethernet8"] = "oid:0x99"
    for n, dump in enumerate(dumps):
        write(tmp_path, f"dumps/counters_{1767225600 + n}.json", dump)
    assert "have no counters in this dump, such as Ethernet8" in read(tmp_path / "dumps", device="sw").notes
    ports = stored(tmp_path, tmp_path / "dumps", device="sw").read("ports").sort("ts_ns")
    assert ports["tx_gbps"].to_list() == [None, 8]


def test_a_late_poll_and_a_brief_pause_are_no_storm(tmp_path):
    seconds = [*range(10), 14, *range(15, 25)]
    held = {t: {"pfc_rx_pause_ns": 900_000_000 * (t >= 14), "tx_bytes": t * 20 * GB} for t in seconds}
    write(tmp_path, "in/links.csv", LINKS)
    write(tmp_path, "in/events", queue_events({("leaf0", "p1"): held}))
    rates = stored(tmp_path, tmp_path / "in").read("queues")
    assert rates["paused_fraction"].max() == pytest.approx(0.9 / 5)
    assert {incident.kind for incident in raised(diagnose(tmp_path / "in"))} <= {"telemetry_gap"}


def test_watchdog_cycles_are_one_storm(tmp_path):
    """The watchdog turns PFC off for a second in every three, and the pause counter stands still meanwhile."""
    held, paused_s = {}, 0
    for t in range(60):
        paused_s += 10 <= t < 50 and t % 3 > 0
        held[t] = {"pfc_rx_pause_ns": paused_s * SECOND, "tx_bytes": (t - paused_s) * 20 * GB}
    write(tmp_path, "links.csv", LINKS)
    write(tmp_path, "events", queue_events({("leaf0", "p1"): held}))
    (incident,) = raised(diagnose(tmp_path))
    assert (incident.root.device, incident.root.port) in (("host0", "p1"), ("leaf0", "p1"))


def busy_and_quiet(quiet_events):
    """Polls every 10 s. Ethernet2 is always busy; Ethernet1 moves 10 GB just before the poll at 60 s."""
    events = []
    for t in range(0, 70, 10):
        events.append(octets(t * GB, T0 + t * SECOND, port="Ethernet2"))
        events += quiet_events(t)
    return events


@pytest.mark.parametrize(
    ("sent", "settings"),
    [(lambda t: True, {}), (lambda t: t in (0, 60), {"unchanged_after": "10s"})],
    ids=["stamped with its last change", "left out while unchanged"],
)
def test_a_quiet_counter_is_alive_and_its_burst_is_not_spread_over_the_silence(tmp_path, sent, settings):
    old, moved = octets(5, T0 - 8 * 86400 * SECOND), octets(5 + 10 * GB, T0 + 60 * SECOND)
    events = busy_and_quiet(lambda t: [moved if t == 60 else old] * sent(t))
    ports = stored(tmp_path, write(tmp_path, "events", events), **settings).read("ports")
    quiet = ports.filter(port="Ethernet1").sort("ts_ns")
    assert quiet["ts_ns"][0] == old["timestamp"]
    assert quiet["tx_gbps"][-3:].to_list() == [0, 0, 8]


def test_timestamps_in_other_units(tmp_path):
    stamps = [1755150808, 1755150808123, "2025-08-14T05:53:29Z", 163114634854]
    file = write(tmp_path, "events", [octets(n, stamp, port=str(n)) for n, stamp in enumerate(stamps)])
    result = read(file)
    assert result["ports"]["ts_ns"].to_list() == [1755150808 * SECOND, 1755150808123 * 10**6, 1755150809 * SECOND]
    assert "163114634854 is not a plausible time" in result.one("rejects", "reason")
    assert read(file, timestamp_unit="10ms").one("ports", "ts_ns", port="3") == 163114634854 * 10**7


def test_one_absurd_timestamp_moves_no_clock(tmp_path):
    events = busy_and_quiet(lambda t: [octets(5)] * (t == 0) + [octets(1, T0 + 90 * 86400 * SECOND, "x")] * (t == 30))
    quiet = read(write(tmp_path, "events", events), unchanged_after="10s")["ports"].filter(port="Ethernet1")
    assert quiet["ts_ns"].max() == T0 + 50 * SECOND


@pytest.mark.parametrize("settings", [{}, {"unchanged_after": "1s"}])
def test_reordered_and_repeated_samples_give_steady_rates(tmp_path, settings):
    events = [octets(n * GB, T0 + n * SECOND, port) for n in range(30) for port in "abc"] * 3
    random.Random(1).shuffle(events)
    rates = tx_gbps(tmp_path, events, **settings)
    assert (len(rates), set(rates[3:])) == (90, {8})


def test_port_discards_are_no_lossless_drops_but_queue_drops_are(tmp_path):
    discards = [
        event(
            {"/interfaces/interface/state/counters/in-discards": 1000 * t},
            T0 + t * SECOND,
            "leaf0",
            interface_name="p1",
        )
        for t in range(20)
    ]
    write(tmp_path, "links.csv", LINKS)
    write(tmp_path, "discards", discards)
    for drops, kinds in ((0, []), (1000, ["lossless_drop"])):
        write(
            tmp_path, "events", queue_events({("leaf0", "p1"): {t: {"dropped_packets": drops * t} for t in range(20)}})
        )
        assert [incident.kind for incident in raised(diagnose(tmp_path))] == kinds


def test_a_missing_signal_is_not_observed_and_never_healthy(tmp_path):
    write(tmp_path, "links.csv", LINKS)
    write(tmp_path, "events", queue_events({("leaf0", "p1"): {t: {"tx_bytes": t * GB} for t in range(20)}}))
    outcomes = diagnose(tmp_path).detectors
    assert {outcome for name, outcome in outcomes.items() if "pause" in name} == {"not_enough_data"}


def test_a_counter_stuck_at_zero_does_not_hide_the_storm_that_its_peer_sees(tmp_path):
    stormed = {t: max(0, t - 10) * SECOND for t in range(30)}
    sending = {t: {"pfc_tx_pause_ns": ns, "pfc_rx_pause_ns": 0} for t, ns in stormed.items()}
    stuck = {t: {"pfc_rx_pause_ns": 0, "pfc_tx_pause_ns": 0, "tx_bytes": min(t, 10) * 20 * GB} for t in stormed}
    write(tmp_path, "links.csv", LINKS)
    write(tmp_path, "events", queue_events({("host0", "p1"): sending, ("leaf0", "p1"): stuck}))
    assert [(incident.kind, incident.root.device) for incident in raised(diagnose(tmp_path))] == [
        ("pause_storm", "host0")
    ]


def test_mangled_names_are_shown_never_guessed_and_can_be_mapped(tmp_path):
    file = write(tmp_path, "lines", f'if,source=s,name=p _octets=5i,s="UP" {T0}\n')
    with pytest.raises(InputError, match=r"_octets, s.*readers.paths"):
        read(file)
    result = read(file, paths=[{"path": "_octets", "column": "ports.rx_bytes"}])
    assert (result.one("ports", "rx_bytes", "up"), list(result.report.unmapped)) == ((5, None), ["s"])
    assert result["ports"].schema["rx_bytes"] == pl.Int64
