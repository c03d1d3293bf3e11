"""Where the planning commands get a fabric from: files, a capture, a store, or one of the simulator's presets."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fabricscope.ingest.readers import ReaderSettings, open_inputs, read_table
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import DEVICES, LINKS, PORTS, QUEUES, SWITCH_SETTINGS
from fabricscope.model.text import plural
from fabricscope.model.topology import Topology

if TYPE_CHECKING:
    from fabricscope.analytics.audit import Subject

_DESCRIBING = (LINKS.name, DEVICES.name, SWITCH_SETTINGS.name)


def load_design(name: str, settings: ReaderSettings | None = None, switches: bool = False) -> Batch:
    """The tables that describe a fabric. A preset is `leaf-spine`, or `leaf-spine:full` at its full size.

    `switches` asks for a preset's switch settings too.
    """
    if Path(name).exists():
        return read_table(name, LINKS.name, settings)
    from fabricscope.synth.presets import PRESETS, wire_preset

    preset, _, size = name.partition(":")
    if preset not in PRESETS or size not in ("", "full"):
        raise InputError(f"{name}: no such file or preset; the presets are {', '.join(PRESETS)}, each also with :full")
    if switches:
        from fabricscope.synth.scenario import preset_tables

        return preset_tables(preset, size or "small")
    return wire_preset(preset, size or "small")


def topology_of(tables: Batch) -> Topology:
    return Topology.build(tables.get(LINKS.name, LINKS.empty()), tables.get(DEVICES.name))


def recent_period(store: Store, last: str | None, start: str | None, end: str | None) -> tuple[int | None, int | None]:
    """The ends of the range that the user chose. `last` counts back from the newest counters. An open end is None."""
    from fabricscope.analytics.sql.window import choose, extent

    window = choose(extent(store, (PORTS, QUEUES)) if last else extent(store), last, start, end)
    return (window.start_ns if last or start else None), (window.end_ns if end else None)


def audit_subject(
    paths: list[Path], design: str | None, store: str | None, intended: str | None, settings: ReaderSettings
) -> tuple["Subject", list[str]]:
    """Files override the store, value by value; links come whole from the last source that has any."""
    from fabricscope.analytics.audit import Subject
    from fabricscope.analytics.capacity.workload.link_states import latest_link_states

    opened = None if store is None else Store.open(store)
    sources = [{name: opened.read(name) for name in _DESCRIBING}] if opened else []
    notes: list[str] = []
    design_file = design if paths and design is not None and Path(design).exists() else None
    if design is not None and design_file is None:
        sources.append(load_design(design, settings, switches=True))
    if paths:
        inputs = open_inputs(paths, design_file, settings)
        for report in inputs.reports:
            if report.rejected and report.rows.keys() & set(_DESCRIBING):
                raise InputError(
                    f"{report.source}: {plural(report.rejected, 'bad row')}, the first at {report.first_reject}"
                )
        sources.append(inputs.static)
        notes = inputs.notes
    tables = concat(sources)
    tables[LINKS.name] = [LINKS.empty(), *(one[LINKS.name] for one in sources if len(one.get(LINKS.name, ())))][-1]
    if not any(len(tables.get(name, ())) for name in (LINKS.name, SWITCH_SETTINGS.name)):
        raise InputError(
            "there are neither links nor switch settings to audit; `fabricscope inspect` shows what was read"
        )

    subject = Subject(topology_of(tables), tables.get(SWITCH_SETTINGS.name, SWITCH_SETTINGS.empty()))
    if opened:
        gbps, down, _ = latest_link_states(opened, subject.topology)
        subject = replace(subject, reported_gbps=gbps, down=down)
    if intended is not None:
        # A plan and LLDP spell names differently: `leaf1.example.net` and `Et1` for `leaf1` and `Ethernet1`.
        names = Names(settings.aliases)
        names.know(subject.topology.links)
        subject = replace(subject, intended=topology_of(names.apply(load_design(intended, settings))))
    return subject, notes
