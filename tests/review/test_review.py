"""Reviews of stores whose every figure is known."""

import json

import pytest

import fabricscope
from fabricscope.dashboards.parts.review_parts import review_report
from fabricscope.ingest.store import Store
from fabricscope.model.incident import Episode, JobImpact, Root
from fabricscope.model.units import DAY, HOUR, MINUTE, parse_time
from tests.alerts.harness import incident
from tests.environment import samples
from tests.review.test_handover import command, holding
from tests.sql.stores import ODD, append

MONDAY = parse_time("2026-01-05")


def fault(name, day, days=0.01, hours=None, job="4711", **changes):
    start_ns, end_ns = (MONDAY + int(at * DAY) for at in (day, day + days))
    times = {"start_ns": start_ns, "detected_ns": start_ns, "end_ns": end_ns, "last_seen_ns": end_ns}
    jobs = (JobImpact(job=job, gpus=8, slowdown=hours and 2, gpu_hours_lost=hours),)
    return incident(name, resolved=True, **{**times, "jobs": jobs, "key": (name,), **changes})


def on_link(name, day, device, port, **changes):
    return fault(
        name, day, **{"kind": "corruption", "layer": "fabric", "root": Root(device=device, port=port), **changes}
    )


def on_gpu(name, day, device, gpu, **changes):
    return fault(name, day, kind="gpu_fault", root=Root(device=device, gpu=gpu), **changes)


def three_weeks(path):
    store = holding(
        path,
        on_link("first", 0, "leaf1", "p1", hours=20),
        on_link("across", 6, "gpu01", "eth0", days=2, hours=40),
        on_link("again", 9, "leaf1", "p1", hours=5, kind="link_flap"),
        on_gpu("gpu", 15, "gpu02", 3, hours=100, job="4712"),
        fault("crowded", 16, kind="incast", layer="fabric", root=Root(device="leaf1", port="p2"), hours=1),
        fault("storm", 17, root=Root(device="gpu03", port="eth0"), job=ODD),
        on_gpu("wrong", 20, "gpu04", 0, days=1, hours=999),
    )
    append(store, "links", [{"a_device": "gpu01", "a_port": "eth0", "b_device": "leaf1", "b_port": "p1"}])
    append(store, "jobs", [{"job": "4712", "name": "llama", "user": "ana"}])
    fabricscope.incidents(store).close("wrong", by="ana", false_alarm=True)
    return store


def test_each_hour_is_charged_once_however_it_is_cut(tmp_path):
    review = fabricscope.review(three_weeks(tmp_path), "30d")
    assert (review.gpu_hours_lost, review.unmeasured, review.before) == (166, 1, None)
    assert [(one.kind, one.gpu_hours_lost) for one in review.by_kind] == [
        ("gpu_fault", 100), ("corruption", 60), ("link_flap", 5), ("incast", 1), ("pause_storm", None)
    ]  # fmt: skip
    assert [(one.job, one.user, one.gpu_hours_lost) for one in review.by_job] == [
        ("4712", "ana", 100), ("4711", None, 66), (ODD, None, None)
    ]  # fmt: skip
    assert [(one.week, one.gpu_hours_lost) for one in review.by_week] == [
        ("2026-01-05", 40), ("2026-01-12", 25), ("2026-01-19", 101)
    ]  # fmt: skip
    assert (review.alerts.raised, review.alerts.false_share) == (7, 1 / 7)
    page = review_report(review)
    assert "At least 166 GPU-hours" in page
    assert "<img" not in page
    assert "<script" not in page


def test_a_period_before_in_which_the_store_has_nothing_is_not_a_period_without_loss(tmp_path):
    store = holding(tmp_path, fault("old", 0, hours=5), fault("new", 100, hours=5))
    assert fabricscope.review(store, "30d").before is None
    weeks = fabricscope.review(store, "30d").by_week
    assert [one.gpu_hours_lost for one in weeks] == [None] * (len(weeks) - 1) + [5]
    assert "No data in this period." in command(store, "review", "--from", "2026-02-01", "--to", "2026-02-08")


def test_a_week_is_compared_with_the_one_before(tmp_path):
    store = three_weeks(tmp_path)
    review = fabricscope.review(store, end="2026-01-19")
    assert (review.gpu_hours_lost, review.before.gpu_hours_lost, review.change) == pytest.approx((25, 40, -0.375))
    (link,) = review.parts
    assert (link.incidents, link.episodes, link.relapses, link.incident_ids) == (2, 2, 1, ("again", "across"))
    assert "25 GPU-hours were lost to 2 incidents" in command(store, "review", "--to", "2026-01-19")


def test_each_part_is_listed_once_and_congestion_is_none(tmp_path):
    store = three_weeks(tmp_path)
    parts = json.loads(command(store, "review", "--last", "30d", "--format", "json"))["parts"]
    assert [(one["type"], one["name"], one["relapses"]) for one in parts] == [
        ("link", "leaf1:p1 to gpu01:eth0", 2), ("gpu", "gpu02 GPU 3", 0), ("nic", "gpu03:eth0", 0)
    ]  # fmt: skip
    assert "keeps failing" in parts[0]["advice"]
    assert fabricscope.review(store, "30d", rank="harm").parts[0].device == "gpu02"


def test_a_server_with_several_sick_gpus_is_the_part_and_one_hang_blames_nobody(tmp_path):
    hang = fault("c", 2, kind="hang", layer="unknown", root=Root(device="gpu02", job="4711", ranks=(3,)))
    store = holding(tmp_path, on_gpu("a", 0, "gpu01", 1), on_gpu("b", 1, "gpu01", 2), hang)
    assert [(one.type, one.name, one.relapses) for one in fabricscope.review(store).parts] == [("host", "gpu01", 1)]


def test_a_switch_that_storms_is_no_reason_to_change_a_cable(tmp_path):
    store = holding(tmp_path, on_link("a", 0, "leaf1", "p1", kind="pause_storm", action="Restart the port."))
    assert fabricscope.review(store).parts[0].advice == "Restart the port."


def test_episodes_that_are_no_longer_listed_still_count(tmp_path):
    hourly = [Episode(start_ns=MONDAY + n * HOUR, end_ns=MONDAY + n * HOUR + MINUTE) for n in (0, *range(191, 240))]
    store = holding(tmp_path, on_link("a", 0, "leaf1", "p1", days=10, hours=240, episodes=hourly, relapses=239))
    (whole,), (half,) = (fabricscope.review(store, last).parts for last in ("30d", "5d"))
    assert (whole.relapses, whole.trend) == (239, "steady")
    assert (half.relapses, half.gpu_hours_lost) == pytest.approx((120, 120), abs=1)


def test_nothing_measured_is_not_nothing_lost(tmp_path):
    assert "no data" in fabricscope.review(Store.create(tmp_path)).notes[0]
    assert fabricscope.review(holding(tmp_path, fault("a", 0, jobs=()))).gpu_hours_lost is None


def test_a_year_of_real_faults(tmp_path):
    events = json.loads(samples("faults/fault_trace.json").read_text(encoding="utf-8"))
    began, found = {}, []
    for event in events:
        node, what = event["node_id"], event["fault_type"]
        if event["event_type"] == "fault_start":
            began.setdefault((node, what["Desc"]), []).append(event["event_time"])
        else:
            day = began[node, what["Desc"]].pop(0)
            cabled = what["Class"] in ("NIC", "Parameter Plane Cable")
            told = (
                {"kind": "link_down", "root": Root(device=node, port="nic")}
                if cabled
                else {"kind": "gpu_fault", "root": Root(device=node)}
            )
            found.append(fault(str(len(found)), day, event["event_time"] - day, jobs=(), **told))
    review = fabricscope.review(holding(tmp_path, *found), "365d")
    worst = review.parts[0]
    assert (worst.device[:8], worst.incidents, worst.relapses, worst.trend) == ("e7b02619", 14, 13, "rising")
    assert review.incidents == sum(part.incidents for part in review.parts) == 584
    assert len({part.device for part in review.parts}) == 231


def test_transceivers_of_both_ends(tmp_path):
    store, at_ns = holding(tmp_path / "store", on_link("a", 0, "leaf1", "Ethernet3/1")), MONDAY + HOUR
    append(store, "links", [{"a_device": "gpu01", "a_port": "mlx5_0:1", "b_device": "leaf1", "b_port": "Ethernet3/1"}])
    power = "/components/component/transceiver/physical-channels/channel/state/input-power/instant"

    def event(values, ago_ns=0, component="Ethernet3 transceiver", **tags):
        tags |= {"source": "leaf1:6030", "component_name": component}
        return json.dumps({"name": "optics", "timestamp": at_ns - ago_ns, "tags": tags, "values": values})

    (tmp_path / "gnmic.json").write_text("\n".join([
        event({power: -20}, MINUTE, channel_index="0"),
        event({power: -1.5}, channel_index="0"),
        event({power: "-9.25"}, channel_index="1"),
        event({power: -30}, component="Ethernet30 transceiver", channel_index="1"),
        event({"/components/component/state/serial-no": "S1", "/components/component/state/temperature/instant": 51}),
    ]))  # fmt: skip
    (tmp_path / "mlxlink.txt").write_text(
        f"{at_ns}\nroot@gpu01:~# mlxlink -d mlx5_0 -m\nModule Info\n-----------\nVendor Serial Number : 007\n"
        "Temperature [C]   : 48 [-5..75]\nRx Power Current [dBm]  : 0.5,-3.25,0.1 [-11..4]\n"
        "Tx Power Current [dBm] : N/A\n"
    )
    analysis = fabricscope.analyze([tmp_path / "gnmic.json", tmp_path / "mlxlink.txt"], store=store.path)
    assert "rejects" not in analysis.rows
    assert list(map(str, fabricscope.review(store).parts[0].transceivers)) == [
        "leaf1:Ethernet3/1 receives -9.2 dBm, 51 °C, serial S1",
        "gpu01:mlx5_0:1 receives -3.2 dBm, 48 °C, serial 007",
    ]


def test_a_switch_says_which_transceiver_a_port_has(tmp_path):
    store = holding(tmp_path / "store", on_link("a", 0, "leaf1", "et-0/0/1"))
    (tmp_path / "telegraf.txt").write_text(
        f'gnmi,source=leaf1,name=et-0/0/1 state/transceiver="FPC0:PIC0:PORT1:Xcvr0" {MONDAY}\n'
        f'gnmi,source=leaf1,name=FPC0:PIC0:PORT1:Xcvr0 state/serial_no="S2" {MONDAY}\n'
    )
    fabricscope.analyze(tmp_path / "telegraf.txt", store=store.path)
    assert [one.serial for one in fabricscope.review(store).parts[0].transceivers] == ["S2"]
