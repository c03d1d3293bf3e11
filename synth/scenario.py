"""Loads a scenario: a built-in one by name, or a YAML file with the tables that it names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import polars as pl

from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch
from fabricscope.model.settings import parse_yaml, validate
from fabricscope.model.tables import DEVICES, LINKS, SWITCH_SETTINGS
from fabricscope.model.topology import Topology
from fabricscope.synth.hardware import Hardware
from fabricscope.synth.presets import PRESETS, preset_named, wire_preset
from fabricscope.synth.spec import TELEMETRY_PROFILES, WEAR_PROFILES, Shape, Spec
from fabricscope.synth.time_scale import scaled
from fabricscope.synth.workload.flow_file import read_flows

Document = dict[str, Any]
TableReader = Callable[[Path, str], Batch]

_LIBRARY = files("fabricscope.synth") / "scenarios"
_MOST_EXTENDS = 8
# The first profile of each section is its default.
_PROFILES = {"telemetry": TELEMETRY_PROFILES, "wear": WEAR_PROFILES}


@dataclass(frozen=True)
class Scenario:
    name: str
    spec: Spec
    topology: Topology
    flows: pl.DataFrame | None = None


def scenario_names() -> list[str]:
    return sorted(entry.name.removesuffix(".yaml") for entry in _LIBRARY.iterdir() if entry.name.endswith(".yaml"))


def scored_names() -> list[str]:
    """The short scenarios, each with known faults or none, that detectors are scored on."""
    return [name for name in scenario_names() if not name.startswith(("demo", "production"))]


def describe(name: str) -> tuple[str, list[str]]:
    """What a built-in scenario shows, and the presets that it is meant for."""
    document, _ = _document(name, Path())
    return document.get("description", ""), document.get("presets") or list(PRESETS)


def load_scenario(
    source: str | Path,
    read_table: TableReader | None = None,
    *,
    preset: str | None = None,
    telemetry: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Scenario:
    """`overrides` holds scenario keys, nested or dotted: `{"switch.kmin_bytes": 100_000, "jobs.0.compute": "1s"}`."""
    document, folder = _document(str(source), Path())
    changes = {"topology.preset": preset, "telemetry.profile": telemetry}
    changes = {**{key: value for key, value in changes.items() if value}, **(overrides or {})}
    return build_scenario(document, str(source), folder, read_table, changes)


def parse_overrides(assignments: Iterable[str]) -> Document:
    """`KEY=VALUE` as the command line gives them, with values in YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key.strip() and equals and value.strip()):
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as switch.pmax=0.1")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


def build_scenario(
    document: Mapping[str, Any],
    name: str = "scenario",
    folder: Path = Path(),
    read_table: TableReader | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Scenario:
    """A scenario from what its file would hold."""
    try:
        resolved = _resolve(_long_form(dict(document)), overrides or {})
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    spec = scaled(validate(Spec, resolved, name))
    try:
        if spec.presets and spec.topology.preset not in (None, *spec.presets):
            raise InputError(f"it is meant for {', '.join(spec.presets)}, and not for {spec.topology.preset}")
        tables = _tables(spec.topology, folder, read_table)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    topology = Topology.build(tables[LINKS.name], tables.get(DEVICES.name))
    return Scenario(name, spec, topology, read_flows(folder / spec.flows) if spec.flows else None)


def preset_tables(preset: str, size: str = "small", **parameters: float) -> Batch:
    """The `links`, `devices` and `switch_settings` of a design, without simulating it."""
    scenario = build_scenario({"topology": {"preset": preset, "size": size, **parameters}}, preset)
    return fabric_tables(Hardware(scenario.topology, scenario.spec))


def fabric_tables(hardware: Hardware) -> Batch:
    topology = hardware.topology
    return {LINKS.name: topology.links, DEVICES.name: topology.devices, SWITCH_SETTINGS.name: hardware.settings_table()}


def _document(source: str, folder: Path, depth: int = 0) -> tuple[Document, Path]:
    """The keys of a scenario on top of those that it extends, and the folder that its paths start from."""
    if source in scenario_names():
        text = (_LIBRARY / f"{source}.yaml").read_text(encoding="utf-8")
    elif (path := folder / source).is_file():
        text, folder = path.read_text(encoding="utf-8-sig", errors="replace"), path.parent
    else:
        raise InputError(f"{source} is neither a file nor a built-in scenario; those are {', '.join(scenario_names())}")
    document = parse_yaml(text, source)
    if not isinstance(document, dict):
        raise InputError(f"{source}: the top level: expected keys and values")
    document = _long_form(document)
    if (parent := document.pop("extends", None)) is None:
        return document, folder
    if depth >= _MOST_EXTENDS:
        raise InputError(f"{source}: extends: the files extend each other in a circle")
    inherited, parent_folder = _document(str(parent), folder, depth + 1)
    return _merged(_anchored(inherited, parent_folder), document), folder


def _anchored(document: Document, folder: Path) -> Document:
    """With paths that hold wherever the file that extends it lies."""
    for owner, key in ((document, "flows"), (document.get("topology"), "links"), (document.get("topology"), "devices")):
        if isinstance(owner, dict) and isinstance(owner.get(key), str):
            owner[key] = str((folder / owner[key]).absolute())
    return document


def _long_form(document: Document) -> Document:
    if isinstance(topology := document.get("topology"), str):
        is_file = topology not in PRESETS and any(mark in topology for mark in "./")
        document["topology"] = {"links": topology, "preset": None} if is_file else {"preset": topology, "links": None}
    for section in _PROFILES:
        if isinstance(profile := document.get(section), str):
            document[section] = {"profile": profile}
    return document


def _merged(base: Any, over: Any) -> Any:
    if isinstance(base, Mapping) and isinstance(over, Mapping):
        return {**base, **{key: _merged(base.get(key), value) for key, value in over.items()}}
    return over


def _overridden(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return _merged(node, value)
    if isinstance(node, list):
        if not path[0].isdecimal() or int(path[0]) >= len(node):
            raise InputError(f"{key}: expected a position from 0 to {len(node) - 1} in place of {path[0]!r}")
        return [_overridden(one, path[1:], value, key) if at == int(path[0]) else one for at, one in enumerate(node)]
    node = node if isinstance(node, Mapping) else {}
    return {**node, path[0]: _overridden(node.get(path[0]), path[1:], value, key)}


def _resolve(document: Document, overrides: Mapping[str, Any]) -> Document:
    """From the weakest to the strongest: the preset, the profiles, the file, its `per_preset`, overrides."""

    def with_overrides(base: Document) -> Document:
        for key, value in overrides.items():
            base = _overridden(base, key.split("."), _long_form({key: value})[key], key)
        return base

    final = with_overrides(document)

    def chosen(name: str, key: str) -> Any:
        return section.get(key) if isinstance(section := final.get(name), dict) else None

    preset = chosen("topology", "preset")
    base = dict(preset_named(str(preset)).defaults) if preset else {}
    for name, profiles in _PROFILES.items():
        if (profile := str(chosen(name, "profile") or next(iter(profiles)))) not in profiles:
            raise InputError(f"{name}.profile: expected one of {', '.join(profiles)}")
        base[name] = profiles[profile]
    variants = final.get("per_preset") or {}
    if not isinstance(variants, dict) or not all(
        name in PRESETS and isinstance(variants[name], dict) for name in variants
    ):
        raise InputError(f"per_preset: expected scenario keys under each of some of {', '.join(PRESETS)}")
    resolved = with_overrides(_merged(_merged(base, document), variants.get(str(preset), {})))
    resolved.pop("per_preset", None)
    return resolved


def _tables(shape: Shape, folder: Path, read_table: TableReader | None) -> Batch:
    parameters = shape.model_dump(exclude={"preset", "size", "links", "devices"}, exclude_none=True)
    if shape.preset is not None:
        return wire_preset(shape.preset, shape.size, **parameters)
    if parameters:
        raise InputError(f"topology.{next(iter(parameters))}: only a preset takes parameters")
    if read_table is None:
        raise InputError("topology: a file of links needs a table reader")
    tables: Batch = {}
    for name, path in ((LINKS.name, shape.links), (DEVICES.name, shape.devices)):
        if path is not None:
            tables |= read_table(folder / path, name)
    return tables
