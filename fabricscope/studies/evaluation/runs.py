"""Plans seeded runs over scenarios and presets, and carries one out."""

import math
from dataclasses import dataclass
from itertools import count, islice

import polars as pl

from analytics.diagnosis.correlator import Correlator
from fabricmodel.errors import InputError
from fabricmodel.incident import Incident
from fabricmodel.schema import Batch
from fabricmodel.tables import COLLECTIVES, QUEUES
from fabricmodel.topology import Topology
from fabricmodel.units import MINUTE, SECOND
from fabricscope.config import Config
from fabricscope.recorder import Recorder
from fabricscope.studies.evaluation.baselines import BASELINES
from fabricscope.studies.evaluation.scoring import Alert, Score, score
from ingest.event_time import BEFORE_ALL
from ingest.stream import TableStream
from synth.presets import PRESETS
from synth.scenario import describe, load_scenario, scenario_names
from synth.simulation import Simulation

OURS = "fabricscope"
# Long enough for the slowest signal, or a window of tails, to report on a fault that has just ended.
_GRACE_NS = 15 * SECOND
_QUIET_RUN_NS = 5 * MINUTE


@dataclass(frozen=True)
class Run:
    scenario: str
    preset: str
    seed: int
    telemetry: str
    duration_ns: int | None = None

    def __str__(self) -> str:
        return f"{self.scenario} on {self.preset}, seed {self.seed}"


def plan(runs: int, quiet_ns: int, seed: int, telemetry: str, scenarios: list[str], presets: list[str]) -> list[Run]:
    """Takes the scenarios in turn, each on another of its presets every round, and every run on its own seed."""
    for preset in set(presets) - PRESETS.keys():
        raise InputError(f"--preset {preset}: no such preset; choose from {', '.join(PRESETS)}")
    names = scenarios or [name for name in scenario_names() if name != "demo"]
    fits = {name: [one for one in describe(name)[1] if not presets or one in presets] for name in names}
    quiet = [name for name in names if fits[name] and not _has_faults(name)]
    faulty = [name for name in names if fits[name] and name not in quiet]
    if not quiet and not faulty:
        raise InputError("none of these scenarios applies to these presets; see `fabricscope simulate --list`")

    def in_turn(among: list[str], wanted: int) -> list[tuple[str, str]]:
        rounds = (
            (name, fits[name][(turn + place) % len(fits[name])]) for turn in count() for place, name in enumerate(among)
        )
        return list(islice(rounds, wanted)) if among else []

    quiet_runs = min(math.ceil(quiet_ns / MINUTE), max(len(quiet), math.ceil(quiet_ns / _QUIET_RUN_NS)))
    cases: list[tuple[str, str, int | None]] = [(*case, None) for case in in_turn(faulty, runs)]
    cases += [(*case, math.ceil(quiet_ns / quiet_runs / SECOND) * SECOND) for case in in_turn(quiet, quiet_runs)]
    return [Run(name, preset, seed + number, telemetry, length) for number, (name, preset, length) in enumerate(cases)]


def carry_out(run: Run, config: Config) -> dict[str, Score]:
    """The score of each method. The detectors are given the telemetry and nothing else."""
    scenario = load_scenario(run.scenario, preset=run.preset, telemetry=run.telemetry)
    simulation = Simulation(scenario, run.seed, duration_ns=run.duration_ns)
    telemetry = simulation.advance(simulation.duration_ns)
    recorder, correlator = Recorder(config, None), Correlator(config.diagnosis)
    digest = recorder.take(simulation.static | telemetry)
    correlator.describe(recorder.static)
    changes = correlator.feed(digest, BEFORE_ALL) + correlator.settle(last=True)
    rows: Batch = {
        QUEUES.name: TableStream(QUEUES, recorder.topology, None).take(telemetry[QUEUES.name]),
        COLLECTIVES.name: COLLECTIVES.merge_duplicates(telemetry.get(COLLECTIVES.name, COLLECTIVES.empty())),
    }
    alerts = {OURS: _alerts(changes), **{name: rule(rows) for name, rule in BASELINES.items()}}
    peers = _peers(recorder.topology)
    return {
        method: score(str(run), simulation.truth, raised, peers, _GRACE_NS, simulation.duration_ns)
        for method, raised in alerts.items()
    }


def _has_faults(scenario: str) -> bool:
    return not (scenario == "healthy" or scenario.startswith("quiet_"))


def _alerts(changes: list[Incident]) -> list[Alert]:
    """Timed by when an incident first warned or paged, and judged by what it said in the end."""
    first = {incident.id: incident.updated_ns for incident in reversed(changes) if incident.severity != "info"}
    final = {incident.id: incident for incident in changes}
    return [
        Alert(final[one].kind, final[one].root, at_ns, final[one].severity == "page") for one, at_ns in first.items()
    ]


def _peers(topology: Topology) -> dict[tuple[str | None, str | None], str]:
    far_ends = pl.Series(topology.names).gather(topology.peer_device)
    return dict(zip(topology.ports.iter_rows(), far_ends, strict=True))
