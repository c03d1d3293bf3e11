"""GPUs that fail or are throttled, from exporters' gauges and the kernel's Xids."""

import polars as pl
import pytest

from fabricscope.model.tables import EVENTS, GPUS, PLACEMENT
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH, STORM, analysis, job, queues, raised

SOUND = {"utilization": 1.0, "clock_mhz": 1900.0, "temperature_c": 60.0, "last_xid": 0, "ecc_uncorrected": 0}


def gpus(odd, every=1, seconds=40):
    """`odd(second)` gives what differs for GPU 1 of host2."""
    rows = [
        {"ts_ns": EPOCH + second * SECOND, "device": host, "gpu": gpu, "pci_address": 0x1B00 + 256 * gpu}
        | SOUND
        | ((odd(second) or {}) if (host, gpu) == ("host2", 1) else {})
        for second in range(0, seconds, every)
        for host in ("host1", "host2")
        for gpu in range(4)
    ]
    return GPUS.complete(pl.DataFrame(rows, infer_schema_length=None))


def xids(*lines):
    rows = [
        {"ts_ns": EPOCH + second * SECOND, "kind": "xid", "device": host, "code": code, "pci": "0000:1c:00"}
        | dict(more)
        for second, host, code, *more in lines
    ]
    return EVENTS.complete(pl.DataFrame(rows))


def alerts(**tables):
    return [one for one in analysis(**tables).incidents if one.severity != "info"]


def test_the_first_xid_of_the_hardware_is_named_and_not_the_clean_up():
    events = xids((3, "host1", 13), (9, "host2", 79), (10, "host1", 45), (10, "host2", 154), (12, "host2", 119))
    (fault,) = alerts(events=events, gpus=gpus(lambda _: None))
    assert (fault.kind, str(fault.root), fault.start_ns) == ("gpu_fault", "host2 GPU 1", EPOCH + 9 * SECOND)
    assert "fell off the bus (Xid 79)" in fault.summary


@pytest.mark.parametrize(("message", "count"), [("12028, Non-fatal, Link 32", 0), ("20034, Fatal, Link 28", 1)])
def test_only_a_fatal_sxid_counts(message, count):
    assert len(raised(events=xids((1, "host2", 1, ("kind", "sxid"), ("message", message))))) == count


@pytest.mark.parametrize("every", [1, 60])
@pytest.mark.parametrize(
    ("odd", "count"),
    [
        (lambda t: {"last_xid": 79 * (t >= 100)}, 1),
        (lambda t: {"last_xid": 79}, 0),
        (lambda t: {"last_xid": 31 * (t >= 100)}, 0),
        (lambda t: {"ecc_uncorrected": 3 + (t >= 100)}, 1),
        (lambda t: {"ecc_uncorrected": 3, "ecc_corrected": t}, 0),
        (lambda t: {"remap_failed": True}, 1),
        (lambda t: {"healthy": t < 100}, 1),
        (lambda t: {"nvlink_errors": 50 * t}, 1),
        (lambda t: {"nvlink_errors": 3 * (t // 20)}, 0),
        (lambda t: t > 50 and {"clock_mhz": 1100.0, "clock_reasons": 0x40}, 1),
        (lambda t: t > 50 and {"clock_mhz": 1400.0, "clock_reasons": 0x4}, 0),
        (lambda t: t > 50 and {"clock_mhz": 345.0, "utilization": 0.0}, 0),
    ],
    ids=["xid", "old-xid", "own-xid", "ecc", "old-ecc", "remap", "amd", "nvlink", "stray", "heat", "cap", "idle"],
)
def test_an_exporter_gives_one_verdict_at_any_poll(odd, count, every):
    assert raised(gpus=gpus(odd, every, 190)) == [("gpu_fault", "host2 GPU 1")] * count


def test_a_job_known_only_from_its_placement_is_named():
    placed = pl.DataFrame({"job": ["hit", "spared"], "rank": 0, "host": ["host2", "host1"], "start_ns": EPOCH})
    (fault,) = alerts(events=xids((9, "host2", 79)), gpus=gpus(lambda _: None), placement=PLACEMENT.complete(placed))
    assert [(one.job, one.gpu_hours_lost) for one in fault.jobs] == [("hit", None)]


def test_a_single_page_cannot_date_its_xid_and_says_so():
    (fault,) = alerts(gpus=gpus(lambda _: {"last_xid": 79}, seconds=1))
    assert "at some time" in fault.summary


def test_the_incident_ends_when_the_gpu_works_though_its_gauge_stays():
    odd = lambda t: t >= 10 and {"last_xid": 94, "utilization": float(t >= 20)}  # noqa: E731
    assert [one.state for one in alerts(gpus=gpus(odd))] == ["resolved"]


def hung():
    return job(lambda step, rank: 20_000 if (step, rank) == (20, 2) else 400)


def test_a_failed_gpu_is_the_cause_of_its_jobs_hang():
    (fault,) = alerts(collectives=hung(), events=xids((10, "host2", 119)), queues=queues(samples=50))
    assert (fault.kind, fault.severity, fault.root.ranks, fault.state) == ("gpu_fault", "page", (2,), "resolved")
    assert fault.gpu_hours_lost == pytest.approx(4 * 19.6 / 3600, rel=0.1)


def test_an_old_gauge_explains_no_hang():
    found = alerts(collectives=hung(), gpus=gpus(lambda _: {"last_xid": 79}))
    assert [one.kind for one in found] == ["hang"]


@pytest.mark.parametrize("reasons", [0x20, 0x4])
@pytest.mark.parametrize("every", [1, 10])
def test_throttling_is_the_reason_for_a_straggler(reasons, every):
    collectives = job(lambda step, rank: 600 if step >= 20 and rank == 2 else 400, steps=80)
    throttled = gpus(lambda t: t >= 10 and {"clock_mhz": 1270.0, "clock_reasons": reasons}, every, 52)
    (fault,) = alerts(collectives=collectives, gpus=throttled)
    assert (fault.kind, fault.root.gpu, fault.root.ranks) == ("gpu_fault", 1, (2,))
    assert fault.gpu_hours_lost == pytest.approx(4 * 60 * 0.2 / 3600, rel=0.2)


def test_a_fault_of_the_fabric_explains_none_of_a_gpu():
    found = raised(queues=queues(STORM), events=xids((11, "host0", 79)))
    assert sorted(found) == [("gpu_fault", "host0"), ("pause_storm", "host0:p1")]
