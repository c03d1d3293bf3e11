"""How a job is split over its nodes, and which ranks meet in each collective of a step."""

from typing import NamedTuple

import numpy as np

from fabricscope.model.tables import ALL_TO_ALL
from fabricscope.model.topology import Ints
from fabricscope.synth.spec import Collective
from fabricscope.synth.workload.collectives import Phase, phases
from fabricscope.synth.workload.training import COMMUNICATOR, METRICS_BYTES

# The share of a step that each kind of parallelism spends in communication.
TENSOR, EXPERT, PIPELINE, DATA = 0.06, 0.08, 0.03, 0.12
NVLINK_SPEED = 8  # times a NIC's
MOST_STAGES, MOST_EXPERTS = 8, 4
SHARE_WITH_EXPERTS = 1 / 3


class Exchange(NamedTuple):
    """One collective of a step, which several communicators each run among themselves."""

    name: str
    op: str
    size: int
    groups: Ints
    """A row of ranks for each communicator."""
    ns: float
    """Roughly how long it takes."""
    phase: Phase | None = None
    """What each communicator sends over the fabric, if anything."""

    @property
    def communicators(self) -> list[str]:
        return [self.name] if self.name == COMMUNICATOR else [f"{self.name}{at}" for at in range(len(self.groups))]


class Split(NamedTuple):
    """Tensor parallelism fills a node. So the ranks of any other communicator lie on one rail."""

    stages: int
    replicas: int
    experts: int
    """Replicas that share one set of experts."""
    tensor: int

    @classmethod
    def draw(cls, nodes: int, width: int, rng: np.random.Generator) -> "Split":
        """`nodes` is a power of two."""
        stages = 2 ** int(rng.integers(min(nodes // 2, MOST_STAGES).bit_length()))
        experts = min(nodes // stages, MOST_EXPERTS) if rng.random() < SHARE_WITH_EXPERTS else 1
        return cls(stages, nodes // stages, experts, width)

    def exchanges(self, step_ns: float, line: float) -> list[Exchange]:
        """In the order of a step. `line` is a NIC's speed, in bytes a nanosecond."""
        grid = np.arange(self.stages * self.replicas * self.tensor).reshape(self.stages, self.replicas, self.tensor)
        in_node = grid.reshape(-1, self.tensor)
        sharing = grid.reshape(-1, self.experts, self.tensor).transpose(0, 2, 1).reshape(-1, self.experts)
        pipelines = grid.transpose(1, 2, 0).reshape(-1, self.stages)
        replicas = grid.transpose(0, 2, 1).reshape(-1, self.replicas)
        sent = step_ns * line
        kinds = [
            Exchange("tp", "all_reduce", round(TENSOR * sent * NVLINK_SPEED / 2), in_node, TENSOR * step_ns),
            _on_fabric("ep", ALL_TO_ALL, round(EXPERT * sent), sharing, EXPERT * step_ns),
            _on_fabric("pp", "send", round(PIPELINE * sent / 2), pipelines, PIPELINE * step_ns),
            _on_fabric("dp", "all_reduce", round(DATA * sent / 2), replicas, DATA * step_ns),
        ]
        gradient_norm = Exchange(COMMUNICATOR, "all_reduce", METRICS_BYTES, grid.reshape(1, -1), 50_000)
        return [*(one for one in kinds if one.groups.shape[1] > 1), gradient_norm]


def _on_fabric(name: str, op: str, size: int, groups: Ints, ns: float) -> Exchange:
    members = groups.shape[1]
    if op == "send":  # activations to the next stage, and gradients back
        phase = Phase([edge for at in range(1, members) for edge in ((at - 1, at, size), (at, at - 1, size))], 1)
    else:
        (phase,) = phases(Collective.model_validate({"op": op, "bytes": max(1, size)}), size, members, [])
    return Exchange(name, op, size, groups, ns, phase)
