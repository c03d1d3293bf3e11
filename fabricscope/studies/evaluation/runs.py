"""Plans seeded runs over scenarios and presets, simulates one, and scores what is made of it."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

import polars as pl

from fabricscope.analytics.correlator import Correlator
from fabricscope.config import Config
from fabricscope.ingest.counters.stream import TableStream
from fabricscope.ingest.event_time.times import BEFORE_ALL
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Incident
from fabricscope.model.schema import Batch
from fabricscope.model.tables import COLLECTIVES, DEVICES, LINKS, QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import MINUTE, SECOND, format_duration
from fabricscope.recorder import Recorder
from fabricscope.studies.evaluation.baselines import BASELINES
from fabricscope.studies.evaluation.scoring import Score, Truth, alerts_of, score
from fabricscope.synth.presets import PRESETS
from fabricscope.synth.scenario import describe, load_scenario, scored_names
from fabricscope.synth.simulation import Simulation
from fabricscope.synth.spec import Wear

OURS = "fabricscope"
# Long enough for the slowest signal, or a window of tails, to report on a fault that has just ended.
_GRACE_POLLS = 15
_QUIET_RUN_NS = 5 * MINUTE


@dataclass(frozen=True)
class Run:
    scenario: str
    preset: str
    seed: int
    telemetry: str
    duration_ns: int | None = None
    poll_ns: int = SECOND
    """The scenario is slowed down, or sped up, until its samples are this far apart."""
    wear: bool = False

    def __str__(self) -> str:
        return f"{self.scenario} on {self.preset}, seed {self.seed}, {format_duration(self.poll_ns)} polls"


@dataclass(frozen=True)
class Simulated:
    """A run that is over. It can be pickled, and diagnosed again with other settings."""

    run: Run
    static: Batch
    telemetry: Batch
    truth: Truth


def plan(
    runs: int,
    quiet_ns: int,
    seed: int,
    telemetry: str,
    scenarios: list[str],
    presets: list[str],
    poll_ns: int = SECOND,
    wear: bool = False,
) -> list[Run]:
    """Takes the scenarios in turn, each on another of its presets every round, and every run on its own seed.

    `quiet_ns` is for polls a second apart. Slower ones get as many polls, and so more time.
    """
    for preset in set(presets) - PRESETS.keys():
        raise InputError(f"--preset {preset}: no such preset; choose from {', '.join(PRESETS)}")
    names = scenarios or scored_names()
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
    cases += [(*case, math.ceil(quiet_ns / quiet_runs / SECOND) * poll_ns) for case in in_turn(quiet, quiet_runs)]
    return [
        Run(name, preset, seed + number, telemetry, length, poll_ns, wear)
        for number, (name, preset, length) in enumerate(cases)
    ]


def simulate(run: Run) -> Simulated:
    overrides: dict[str, Any] = {"wear.profile": "everyday"} if run.wear else {}
    load = partial(load_scenario, run.scenario, preset=run.preset, telemetry=run.telemetry)
    scenario = load(overrides=overrides)
    if (factor := run.poll_ns / scenario.spec.sample_interval) != 1:
        scenario = load(overrides=overrides | {"time_scale": scenario.spec.time_scale * factor})
    if not run.wear:
        scenario = replace(scenario, spec=scenario.spec.model_copy(update={"wear": Wear()}))
    simulation = Simulation(scenario, run.seed, duration_ns=run.duration_ns)
    telemetry = simulation.advance(simulation.duration_ns)
    return Simulated(run, simulation.static, telemetry, truth_of(simulation))


def truth_of(simulation: Simulation) -> Truth:
    """Of the time that has been simulated."""
    scenario, gpus = simulation.scenario, len(simulation.world.hardware.hosts)
    grace_ns = _GRACE_POLLS * scenario.spec.sample_interval
    return Truth(simulation.truth, simulation.worn, _peers(scenario.topology), grace_ns, simulation.elapsed_ns, gpus)


def diagnose(simulated: Simulated, config: Config) -> list[Incident]:
    """Every revision of every incident, in order. The detectors are given the tables and nothing else."""
    correlator = Correlator(config.diagnosis)
    with closing(Recorder(config, None)) as recorder:
        digest = recorder.take(simulated.static | simulated.telemetry)
        correlator.describe(recorder.static)
    return correlator.feed(digest, BEFORE_ALL) + correlator.settle(last=True)


def score_detectors(simulated: Simulated, config: Config) -> Score:
    return score(str(simulated.run), simulated.truth, alerts_of(diagnose(simulated, config)))


def score_baselines(simulated: Simulated) -> dict[str, Score]:
    run, telemetry = simulated.run, simulated.telemetry
    topology = Topology.build(simulated.static[LINKS.name], simulated.static[DEVICES.name])
    rows: Batch = {
        QUEUES.name: TableStream(QUEUES, topology, None).take(telemetry[QUEUES.name]),
        COLLECTIVES.name: COLLECTIVES.merge_duplicates(telemetry.get(COLLECTIVES.name, COLLECTIVES.empty())),
    }
    return {name: score(str(run), simulated.truth, rule(rows, run.poll_ns)) for name, rule in BASELINES.items()}


def carry_out(run: Run, config: Config) -> dict[str, Score]:
    """The score of each method."""
    simulated = simulate(run)
    return {OURS: score_detectors(simulated, config), **score_baselines(simulated)}


def _has_faults(scenario: str) -> bool:
    return not (scenario == "healthy" or scenario.startswith("quiet_"))


def _peers(topology: Topology) -> dict[tuple[str | None, str | None], str]:
    far_ends = pl.Series(topology.names).gather(topology.peer_device)
    return dict(zip(topology.ports.iter_rows(), far_ends, strict=True))
