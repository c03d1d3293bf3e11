"""`simulate` and `compare` as users run them, and what they say about bad input."""

import json

import polars as pl
import pytest
import yaml
from typer.testing import CliRunner

from fabricscope.cli.main import build_app
from fabricscope.ingest.readers import open_inputs
from fabricscope.model.errors import InputError
from fabricscope.model.topology import Topology
from fabricscope.synth.presets import PRESETS, wire_preset
from tests.environment import REPOSITORY, cli, samples

LINKS = "a_device,a_port,b_device,b_port,speed_gbps,delay_ns\n" + "".join(
    f"host{number},p1,leaf0,p{number},100,1000\n" for number in range(3)
)
REPLAY = {"topology": "links.csv", "flows": "flows.csv", "epoch_ns": 0, "duration": "3ms", "sample_interval": "100us"}


def invoke(*args):
    result = CliRunner().invoke(build_app(args[0]), [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def replay(folder, flows, /, **keys):
    (folder / "links.csv").write_text(LINKS)
    (folder / "flows.csv").write_text(flows)
    (folder / "scenario.yaml").write_text(yaml.safe_dump(REPLAY | keys))
    invoke("simulate", folder / "scenario.yaml", "--out", folder / "out")
    return pl.read_parquet(folder / "out" / "flows.parquet")


def test_a_capture_holds_the_tables_and_the_truth(tmp_path):
    done = cli("simulate", "demo", "--duration", "14s", "--out", tmp_path)
    (fault,) = json.loads((tmp_path / "truth.json").read_text())["faults"]
    assert fault["device"] in done.stdout
    tables = {path.stem for path in tmp_path.glob("*.parquet")}
    assert tables == {
        "links",
        "devices",
        "placement",
        "switch_settings",
        "queues",
        "ports",
        "collectives",
        "probes",
    } | {"gpus", "priorities"}
    invoke("simulate", "quiet_idle", "--duration", "1s", "--out", tmp_path)
    assert not (tmp_path / "collectives.parquet").exists()


def test_a_capture_of_somebody_else_is_not_replaced(tmp_path):
    (tmp_path / "queues.parquet").write_text("precious")
    with pytest.raises(InputError, match="not from an earlier simulation"):
        invoke("simulate", "healthy", "--out", tmp_path)
    assert (tmp_path / "queues.parquet").read_text() == "precious"


def test_gnmic_events_carry_the_same_bytes(tmp_path):
    def sent(emit):
        invoke("simulate", "healthy", "--duration", "2s", "--emit", emit, "--out", tmp_path / emit)
        rows = pl.concat(batch["queues"] for batch in open_inputs([tmp_path / emit]).batches() if "queues" in batch)
        return rows["tx_bytes"].sum()

    assert sent("gnmic") == sent("native") > 0
    assert (tmp_path / "gnmic" / "gnmic-events.json").stat().st_size > 0


def test_a_stream_of_events_and_tables_is_diagnosed_as_its_truth_says(tmp_path):
    (tmp_path / "config.yaml").write_text("readers: {topics: [telemetry]}")
    log = ("--kafka", f"file:{tmp_path / 'log'}", "--config", tmp_path / "config.yaml")
    (fault,) = json.loads(invoke("simulate", "demo", "--duration", "18s", "--emit", "gnmic", "--format", "json", *log))
    cli("run", *log, "--store", tmp_path / "store", "--until-idle", "1s")
    query = "SELECT kind, root_device FROM incidents WHERE severity = 'page'"
    found = json.loads(invoke("sql", query, "--store", tmp_path / "store", "--format", "json"))
    assert found == [{"kind": "pause_storm", "root_device": fault["device"]}]


def test_replayed_flows_share_a_link_of_any_topology(tmp_path):
    flows = "flow,src,dst,bytes,start_ns\na,host0,host2,5000000,0\nb,host1,host2,5000000,0\nc,host0,host1,1,9000000\n"
    times = replay(tmp_path, flows, transport={"congestion_control": "none"})["fct_ns"].to_list()
    assert times == [pytest.approx(10**7 * 4178 / 4096 / 12.5, rel=0.02)] * 2 + [None]


@pytest.mark.parametrize("name", ["incast08_dcqcn", "incast16_pfc", "pause_storm_dcqcn"])
def test_flows_finish_as_they_do_at_packet_level(tmp_path, name):
    folder = samples(f"captures/{name}")
    case = json.loads((folder / "case.json").read_text())
    given = case["parameters"]
    storm = {"kind": "pause_storm", "device": "host6", "port": "p1", "start": "4ms", "end": "9ms"}
    document = REPLAY | {
        "topology": str(folder / "links.csv"),
        "epoch_ns": given["epoch_ns"],
        "duration": "16ms",
        "transport": {"congestion_control": given["cc_mode"], "mtu_bytes": 1000, "header_bytes": 48},
        "switch": {key: given[key] for key in ("buffer_bytes", "kmin_bytes", "kmax_bytes", "pmax")},
        "faults": [storm] if case["events"] else [],
    }
    expected = {flow["flow"]: flow["fct_ns"] for flow in case["foreground_flows"]}
    flows = pl.read_csv(folder / "flows.csv").filter(pl.col("flow").is_in(list(expected)))
    times = replay(tmp_path, flows.write_csv(), **document)["fct_ns"]
    assert (times.max(), times.median()) == pytest.approx((flows["fct_ns"].max(), flows["fct_ns"].median()), rel=0.15)


@pytest.mark.parametrize(
    ("flows", "message"),
    [
        ("flow,src,dst,bytes\na,host0,host1,5\n", "no column start_ns"),
        ("flow,src,dst,bytes,start_ns\na,host0,host1,many,0\n", "row 1: bytes must be"),
        ("flow,src,dst,bytes,start_ns\na,host0,host9,5,0\n", "flow a: the topology has no device 'host9'"),
        ("flow,src,dst,bytes,start_ns,path\na,host0,host1,5,0,host0>host1\n", "needs a link from host0 to host1"),
        ("", "not a CSV or Parquet table"),
    ],
)
def test_bad_flows_are_named(tmp_path, flows, message):
    with pytest.raises(InputError, match=message):
        replay(tmp_path, flows)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("switch.kmin_byte=5", "switch.kmin_byte: unknown key; did you mean kmin_bytes"),
        ("switch={kmin_bytes: 9, kmax_bytes: 3}", "switch.kmin_bytes: must not be above"),
        ("switch.buffer_bytes=1000", "for headroom alone"),
        ("duration=5", "duration: '5' is not a duration"),
        ("topology=clos", "there is no preset 'clos'"),
        ("topology.planes=2", "topology.planes: leaf-spine has no such parameter"),
        ("topology.hosts=30", "30 is not a multiple of 8"),
        ("jobs.0.ranks=99", r"jobs\[0\]: needs 99 hosts"),
        ("jobs.7.ranks=2", "expected a position from 0 to 1"),
        ("faults=[{kind: link_down, device: leaf0, port: p99}]", r"faults\[0\]: leaf0 has no port 'p99'"),
        ("faults=[{kind: plane_down}]", "needs a fabric of several planes"),
        ("faults=[{kind: hang, start: 5s, end: 2s}]", r"faults\[0\]: end must be after start"),
        ("faults=[{kind: hang, gbps: 5}]", r"faults\[0\]: hang takes no gbps"),
        ("telemetry=perfect", "telemetry.profile: expected one of"),
        ("pmax", "expected KEY=VALUE"),
    ],
)
def test_a_bad_key_is_named(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        invoke("simulate", "healthy", "--set", setting, "--out", tmp_path)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_uses_each_port_once_and_gives_hosts_their_bandwidth(name):
    tables = wire_preset(name)
    topology = Topology.build(tables["links"], tables["devices"])
    assert topology.notes == ()
    assert topology.is_host.sum() == PRESETS[name].small["hosts"]
    assert topology.speed_gbps[topology.ports_of(topology.device_id("host0"))].sum() == PRESETS[name].small["host_gbps"]


def test_the_full_dual_plane_design_fills_its_switches():
    tables = wire_preset("dual-plane", "full")
    ends = pl.concat(tables["links"].select(device=f"{end}_device", gbps="speed_gbps") for end in "ab")
    totals = ends.group_by("device").sum().group_by("gbps").len()
    assert dict(totals.rows()) == {400: 15_360, 128 * 400: 2 * (120 + 64)}


def test_compare_reports_hardware_hops_and_a_failure(tmp_path):
    flags = ("--set", "duration=500ms", "--fail", "plane_down", "--seeds", 1, "--plot", tmp_path / "plot.png")
    clos, planar = json.loads(
        invoke("compare", "leaf-spine:oversubscription=2", "flat-planar", *flags, "--format", "json")
    )
    assert (clos["switches"], clos["optics"], clos["failure"]) == (8 + 4, 64 + 32, "no planes")
    assert clos["hops"] == pytest.approx(2 + 2 / 8, rel=0.01)
    assert 1.02 < planar["failure_slowdown"] < 8 / 7
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_documented_scenario_runs(tmp_path):
    page = (REPOSITORY / "docs" / "scenarios.md").read_text()
    (tmp_path / "example.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    faults = json.loads(
        invoke("simulate", tmp_path / "example.yaml", "--duration", "9s", "--out", tmp_path, "--format", "json")
    )
    assert [fault["kind"] for fault in faults] == ["slow_link"]
