import json

from fabricscope.cli.inspect_report import inspect_inputs
from fabricscope.ingest.readers import open_inputs
from tests.environment import cli
from tests.readers.diagnosis import LINKS, queue_events
from tests.readers.examples import EXAMPLES
from tests.readers.harness import T0, event, write


def test_it_reports_formats_signals_gaps_and_detectors(tmp_path):
    fast = {t: {"pfc_rx_frames": t} | ({"tx_bytes": t} if t % 10 == 0 else {}) for t in range(31)}
    events = queue_events({("leaf0", "p1"): fast, ("leaf0", "p9"): {0: {"dropped_packets": 0}}})
    write(tmp_path, "events", [*events, event({"/a/b": 1}), event({"/a/b": 1}, ts=5), event({}, T0)])
    write(tmp_path, "links.csv", LINKS)
    report = inspect_inputs(open_inputs([tmp_path], assume=True))
    counts = [(file["format"], file["rows"], file["rejected"], file["skipped"]) for file in report["files"]]
    assert counts == [("gnmic event", 32, 1, 1), ("CSV", 2, 0, 0)]
    assert report["unmapped"] == [{"field": "/a/b", "values": 1}]
    (device,) = report["devices"]
    cadence = {signal["signal"]: signal["interval_ns"] for signal in device["signals"]}
    assert cadence == {"queues.tx_bytes": 10**10, "queues.pfc_rx_frames": 10**9, "queues.dropped_packets": None}
    assert report["ports_missing_from_topology"] == [{"device": "leaf0", "port": "p9"}]
    assert report["devices_without_telemetry"] == ["host0", "host1"]
    detectors = {each["detector"]: each for each in report["detectors"]}
    assert any(each["can_run"] for name, each in detectors.items() if "pause" in name)
    assert (detectors["hang"]["can_run"], detectors["hang"]["needs"]) == (False, ["collectives.start_ns or events.job"])
    assert detectors["lossless_drop"]["needs"] == ["a second sample of queues.dropped_packets"]


def test_the_command_shows_a_snapshot_and_says_what_it_lacks(tmp_path):
    file = write(tmp_path, "[red]show", EXAMPLES["show"][1])
    shown = cli("inspect", file, "--device", "leaf7").stdout
    for text in ("[red]show", "SONiC show table", "leaf7", "queues, once: pfc_rx_frames", "need --time"):
        assert text in shown
    done = cli("inspect", write(tmp_path, "poem", "No counters here.\n"), "--format", "json", status=2)
    assert (json.loads(done.stdout)["files"][0]["format"], done.stderr) == (None, "error: no rows were read\n")
