"""The report of `fabricscope inspect`."""

from collections import Counter
from typing import Any

from fabricscope.analytics.detectors.registry import DETECTORS
from fabricscope.cli.output import Format, print_json, print_rows, say
from fabricscope.ingest.readers import Inputs
from fabricscope.ingest.readers.prometheus.advice import left_off, ways_to_get
from fabricscope.ingest.readers.report import Report, why_unread
from fabricscope.ingest.validation.survey import Survey, survey
from fabricscope.model.tables import LINKS
from fabricscope.model.text import listed
from fabricscope.model.topology import natural_key
from fabricscope.model.units import format_duration

_FILE_COLUMNS = ("file", "format", "rows", "rejected", "skipped", "unmapped")
_MOST_LINES, _NAMES_SHOWN = 20, 8


def inspect_inputs(inputs: Inputs) -> dict[str, Any]:
    found = survey(inputs.static, inputs.batches())
    unmapped = sum((report.unmapped for report in inputs.reports), Counter[str]())
    # A counter needs two samples to give a rate.
    once = set(found.devices["signal"]) - set(found.devices.drop_nulls("interval_ns")["signal"])
    programs = {program for report in inputs.reports for program in report.programs}
    detectors = [_detector(detector, found.signals, once) for detector in DETECTORS]
    return {
        "refused": [{"file": each.source, "reason": why_unread(each)} for each in inputs.reports if _is_refused(each)],
        "files": [_file(report) for report in inputs.reports],
        "unmapped": [{"field": name, "values": count} for name, count in unmapped.most_common()],
        "devices": _devices(found),
        "links": inputs.static.get(LINKS.name, LINKS.empty()).height,
        "ports_missing_from_topology": [{"device": device, "port": port} for device, port in found.unknown_ports],
        "devices_without_telemetry": found.silent_devices,
        "detectors": detectors,
        "exporters": sorted(programs),
        "enable": _to_enable(found.signals, programs) if any(map(_is_prometheus, inputs.reports)) else [],
        "notes": inputs.notes,
    }


def show(report: dict[str, Any], output: Format) -> None:
    if output is Format.JSON:
        print_json(report)
        return
    if output is Format.CSV:
        print_rows(report["files"], output, _FILE_COLUMNS)
        return
    refused = [f"{each['file']}: {each['reason']}" for each in report["refused"]]
    _section("Refused", refused)
    if refused:
        say()
    print_rows(_folded(report["files"]), output, _FILE_COLUMNS)
    skipped = sum((Counter(file["skipped_by_reason"]) for file in report["files"]), Counter[str]())
    _section("Skipped", [f"{reason}: {count:,}" for reason, count in skipped.most_common()])
    _section(
        "Unmapped fields (readers.paths maps more)",
        [f"{each['field']} ({each['values']:,})" for each in report["unmapped"]],
    )
    _section("Signals", _signal_lines(report["devices"]), limit=4 * _MOST_LINES)
    if report["links"]:
        ports = [f"{each['device']}:{each['port']}" for each in report["ports_missing_from_topology"]]
        _section(
            "Ports missing from the topology (readers.aliases renames them)",
            [listed(ports, _NAMES_SHOWN)] if ports else [],
        )
        silent = report["devices_without_telemetry"] if report["devices"] else []
        _section("Devices without telemetry", [listed(silent, _NAMES_SHOWN)] if silent else [])
    elif report["devices"]:
        _section("Topology", ["None: pauses cannot be followed to their root. Add it with --topology."])
    able = [each["detector"] for each in report["detectors"] if each["can_run"]]
    _section("Detectors that can run", [", ".join(able) or "none"])
    unable = [
        f"{each['detector']}: needs {'; '.join(each['needs'])}" for each in report["detectors"] if not each["can_run"]
    ]
    _section("Detectors that cannot", unable)
    _section("To enable more", [_step(**each) for each in report["enable"]])
    reasons = {each["reason"] for each in report["refused"]}
    _section("Notes", [note for note in report["notes"] if not note.endswith(tuple(reasons))])


def _step(program: str, step: str, running: bool, detectors: list[str]) -> str:
    return f"{program}{'' if running else ' (not seen)'}: {step}; for {', '.join(detectors)}"


def _is_refused(report: Report) -> bool:
    return not (report.rows.total() or report.is_log)


def _is_prometheus(report: Report) -> bool:
    return any(name.startswith("Prometheus") for name in report.formats) and bool(report.rows or report.unmapped)


def _to_enable(signals: set[str], programs: set[str]) -> list[dict[str, Any]]:
    """For each change to an exporter, the detectors that lack what it gives."""
    helped: dict[tuple[str, str], list[str]] = {}
    for detector in DETECTORS:
        for choices in (need.split("|") for need in detector.needs):
            for way in () if signals.intersection(choices) else ways_to_get(choices, programs):
                helped.setdefault(way, []).append(detector.name)
    for program, step, name in left_off(signals, programs):
        helped.setdefault((program, step), []).append(name)
    return [
        {"program": program, "step": step, "running": program in programs, "detectors": list(dict.fromkeys(names))}
        for (program, step), names in sorted(helped.items(), key=lambda each: (each[0][0] not in programs, each[0][0]))
    ]


def _file(report: Report) -> dict[str, Any]:
    return {
        "file": report.source,
        "format": ", ".join(report.formats) or None,
        "rows": report.rows.total(),
        "rejected": report.rejected if report.formats else 0,
        "skipped": report.skipped.total(),
        "unmapped": len(report.unmapped),
        "rows_by_table": dict(+report.rows),
        "skipped_by_reason": dict(report.skipped),
    }


def _devices(found: Survey) -> list[dict[str, Any]]:
    signals = {device: own.drop("device").to_dicts() for (device,), own in found.devices.group_by("device")}
    return [{"device": device, "signals": signals[device]} for device in sorted(signals, key=natural_key)]


def _detector(detector: Any, signals: set[str], once: set[str]) -> dict[str, Any]:
    usable = signals - once
    needs = [
        ("a second sample of " if once & set(choices) else "")
        + " or ".join([c for c in choices if c in once] or choices)
        for choices in (need.split("|") for need in detector.needs)
        if not usable.intersection(choices)
    ]
    return {"detector": detector.name, "can_run": detector.can_run(usable), "needs": needs}


def _folded(files: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Many files are shown as one row for each format."""
    if len(files) <= _MOST_LINES:
        return files
    rows = []
    for name in dict.fromkeys(file["format"] for file in files):
        own = [file for file in files if file["format"] == name]
        sums = {column: sum(file[column] for file in own) for column in ("rows", "rejected", "skipped")}
        label = listed((file["file"] for file in own), 1)
        rows.append({"file": label, "format": name, "unmapped": max(file["unmapped"] for file in own), **sums})
    return rows


def _signal_lines(devices: list[dict[str, Any]]) -> list[str]:
    """Devices with the same signals at the same cadence share their lines."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for device in devices:
        groups: dict[str, list[str]] = {}
        for signal in device["signals"]:
            table, _, column = signal["signal"].partition(".")
            interval = signal["interval_ns"]
            cadence = "once" if interval is None else f"every {format_duration(float(f'{interval:.2g}'))}"
            groups.setdefault(f"{table}, {cadence}", []).append(column)
        lines = tuple(f"  {group}: {', '.join(columns)}" for group, columns in groups.items())
        alike.setdefault(lines, []).append(device["device"])
    return [line for lines, names in alike.items() for line in (listed(names, _NAMES_SHOWN), *lines)]


def _section(title: str, lines: list[str], limit: int = _MOST_LINES) -> None:
    if lines:
        say()
        say(title, "bold")
        for line in lines[:limit]:
            say(f"  {line}")
        if len(lines) > limit:
            say(f"  and {len(lines) - limit:,} more; --format json lists them all")
