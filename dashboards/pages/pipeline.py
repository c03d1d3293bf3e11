"""Can I trust this screen?"""

import time

import polars as pl
import streamlit as st

from fabricscope.analytics.views import health, pipeline
from fabricscope.analytics.views.freshness import service_state
from fabricscope.analytics.views.health import Indicator
from fabricscope.dashboards import markup
from fabricscope.dashboards.markup import Html, tag
from fabricscope.dashboards.spelling import moment, spell
from fabricscope.dashboards.visit import Visit, typed
from fabricscope.model.status import ServiceStatus
from fabricscope.model.text import listed, plural
from fabricscope.model.topology import natural_key
from fabricscope.model.units import HOUR

_MOST_DEVICES, _MOST_REJECTS, _MOST_SILENCES, _MOST_NAMES, _MOST_PAYLOAD = 100, 30, 20, 40, 300
_TONES = {"running": "healthy", "catching up": "degraded", "reporting": "healthy", "healthy": "healthy"}
_TONES |= {"never reported": "unknown", "not_enough_data": "unknown", "finding": "degraded"}


def show(visit: Visit) -> None:
    devices, rejects = pipeline.coverage(visit.period), pipeline.rejects(visit.site.store)
    silences = pipeline.silences(visit.period, devices)
    counts = _counts(visit, pipeline.reporting_reading(devices, silences), devices, rejects)
    st.html(markup.tiles([health.age_reading(visit.fresh), pipeline.lag_reading(visit.fresh), *counts]))
    if visit.fresh.services:
        _services(visit.fresh.services, visit.fresh.current)
    _silences(visit, silences)
    _never_reported(devices.filter(state="never reported"))
    _rejects(rejects)
    _coverage(visit, devices)


def _silences(visit: Visit, silences: pl.DataFrame) -> None:
    """Devices that fell silent and came back together share a row, as they most likely share a collector."""
    if silences.is_empty():
        return
    poll_ns = visit.period.sample_ns
    together = silences.group_by(
        start=pl.col("start_ns") // poll_ns, end=pl.col("end_ns") // poll_ns, maintain_order=True
    )
    groups = together.agg("device", pl.min("start_ns"), pl.max("end_ns")).drop("start", "end")
    rows = []
    for names, start_ns, end_ns in groups.head(_MOST_SILENCES).iter_rows():
        length_ns = (end_ns or visit.window.end_ns) - start_ns
        back = moment(end_ns, length_ns) if end_ns else markup.status("warning", "still silent")
        rows.append((_names(names), moment(start_ns, length_ns), back, spell(length_ns, "ns")))
    cut = f"; the newest {len(rows)} of {groups.height:,}" * (groups.height > len(rows))
    st.html(markup.heading("Silent devices", f"a fault there may have gone unseen{cut}"))
    st.html(markup.table(["Devices", "Last sample", "Next sample", "Silent for"], rows, (3,)))


def _never_reported(devices: pl.DataFrame) -> None:
    if devices.is_empty():
        return
    roles = devices.group_by("role", maintain_order=True).agg("device")
    st.html(markup.heading("Never reported", "in the topology, but with no counters up to the end of the range"))
    st.html(
        markup.table(
            ["Tier", "Count", "Devices"],
            [(role, f"{len(names):,}", _names(names)) for role, names in roles.rows()],
            (1,),
        )
    )


def _names(names: list[str]) -> str:
    return listed(sorted(names, key=natural_key), _MOST_NAMES)


def _rejects(rejects: pl.DataFrame) -> None:
    st.html(markup.heading("Rejects", "all that the store holds, each kind with its newest example"))
    rows = [
        (
            f"{row['count']:,}",
            tag(
                "div",
                tag("b", row["reason"]),
                tag("div", f"{row['source']}, at {row['position']}", style="detail"),
                tag("code", row["payload"][:_MOST_PAYLOAD]) if row["payload"] else None,
                style="reject",
            ),
        )
        for row in rejects.head(_MOST_REJECTS).iter_rows(named=True)
    ]
    st.html(
        markup.table(["Count", "Reason, source and payload"], rows, (0,))
        if rows
        else markup.empty("Nothing has been rejected.")
    )


def _counts(
    visit: Visit, reporting: Indicator, devices: pl.DataFrame, rejects: pl.DataFrame
) -> list[Indicator | tuple[str, str, str]]:
    newest = rejects.select(pl.max("received_ns")).item()
    return [
        health.out_of_date(reporting) if visit.fresh.why else reporting,
        ("Counter resets", f"{devices['resets'].sum():,}", "They give no rate, and no spike"),
        ("Rejected rows", f"{rejects['count'].sum():,}", f"Newest {moment(newest, HOUR)}" if newest else "None so far"),
    ]


def _state(state: str) -> Html:
    return markup.status(_TONES.get(state, "warning"), state.replace("_", " "))


def _duties(status: ServiceStatus) -> str:
    shards = [f"shards {', '.join(map(str, status.shards))}"] if status.shards else []
    return "; ".join(["correlator"] * status.correlator + shards) or "standby"


def _services(services: tuple[ServiceStatus, ...], current: list[ServiceStatus]) -> None:
    now = time.time_ns()
    rows = [
        (
            one.worker_id,
            _state(service_state(one, now)),
            f"{spell(max(0, now - one.updated_ns), 'ns')} ago",
            one.watermark_ns and moment(one.watermark_ns, HOUR),
            _duties(one) if one in current else "",
            spell(pipeline.lag_of(one), "count"),
            f"{sum(one.rows.values()):,}",
            f"{one.late_rows:,}",
        )
        for one in services
    ]
    st.html(markup.heading("Service"))
    st.html(
        markup.table(
            ["Worker", "State", "Last heard", "Diagnosed up to", "Duties", "Lag, messages", "Rows", "Late rows"],
            rows,
            range(5, 8),
        )
    )
    with st.expander("Checks and partitions"):
        checks = [(name, _state(outcome), one.worker_id) for one in current for name, outcome in one.detectors.items()]
        st.html(markup.table(["Check", "Latest outcome", "Worker"], checks))
        parts = sorted((part for one in current for part in one.partitions), key=lambda part: -(part.lag or 0))
        places = [(part.topic, part.partition, f"{part.position:,}", spell(part.lag, "count")) for part in parts]
        st.html(markup.table(["Topic", "Partition", "Position", "Lag, messages"], places, (1, 2, 3)))


def _coverage(visit: Visit, devices: pl.DataFrame) -> None:
    st.html(markup.heading("Who supplies what", "devices that reported each signal at the end of the range"))
    if devices.is_empty():
        st.html(markup.empty("No device has reported in this range, and there is no topology."))
        return
    roles = [
        (
            row["role"],
            f"{row['reporting']:,} of {row['devices']:,}",
            *(_share(row[name], row["devices"]) for name in pipeline.SUPPLIES),
        )
        for row in pipeline.coverage_by_role(devices).iter_rows(named=True)
    ]
    st.html(markup.table(["Tier", "Reporting", *pipeline.SUPPLIES], roles))
    with st.container(horizontal=True, vertical_alignment="center"):
        title = st.container()
        wanted = typed("Find a device", "find", "", width=240, label_visibility="collapsed", hint="Find a device")
    found = devices.filter(pl.col("device").str.to_lowercase().str.contains(wanted.strip().lower(), literal=True))
    cut = f"; the first {_MOST_DEVICES} are shown" * (found.height > _MOST_DEVICES)
    title.html(markup.heading(plural(found.height, "device"), f"silent ones first{cut}"))
    rows = [
        (
            row["device"],
            _state(row["state"]),
            row["last_ns"] and moment(row["last_ns"], visit.window.length_ns),
            row["interval_ns"] and spell(row["interval_ns"], "ns"),
            *("✓" if row[name] else None for name in pipeline.SUPPLIES),
        )
        for row in found.head(_MOST_DEVICES).iter_rows(named=True)
    ]
    st.html(markup.table(["Device", "State", "Last sample", "Every", *pipeline.SUPPLIES], rows))


def _share(n: int, of: int) -> str | None:
    return "all" if n == of else f"{n:,}" if n else None
