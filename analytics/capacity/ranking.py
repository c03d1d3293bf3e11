"""Every single failure, worst first."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from analytics.capacity.balancing import ADAPTIVE_ROUNDS
from analytics.capacity.cases import KINDS, PLANE, SWITCH, Cases, single_failures
from analytics.capacity.load import DIGITS, TRACE_GBPS, Load, communication_share, slowdown_of
from analytics.capacity.sweep import EDGE, EDGE_SLOT, INNER, INNER_SLOT, LOST, OWN_LINK, SEVERED
from analytics.capacity.trunks import mix, numbered
from fabricmodel.topology import Floats, Ints

# Adaptive and hashed routing need the whole fabric worked out for each case. This much work is some tens of seconds.
_MOST_WORK = 600_000_000
_FEWEST_CASES = 6
_OUTCOME = ("utilization", "max_utilization", "unreachable_gbps", "severed_gbps", "slowdown")


@dataclass(frozen=True, eq=False)
class Ranking:
    now: Load
    """Before any further failure."""
    cases: Cases
    outcomes: pl.DataFrame
    """One row a case."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, now: Load) -> "Ranking":
        fabric, demand, routing = now.traffic.folded.fabric, now.traffic.demand, now.traffic.routing
        cases = single_failures(fabric, demand, routing.plain)
        found, notes = (cases.outcomes, ()) if routing.plain == routing else _rebalanced(cases, now)
        inner, worst = np.round(found[:, INNER], DIGITS), np.round(np.maximum(found[:, INNER], found[:, EDGE]), DIGITS)
        fabric_only = now.fabric_only and now.fabric_utilization is not None
        slowdown = slowdown_of(worst.astype(np.float64), now.max_utilization, communication_share(demand))
        outcomes = pl.DataFrame(
            {
                "utilization": inner if fabric_only else worst,
                "max_utilization": worst,
                "unreachable_gbps": np.round(now.unreachable_gbps + found[:, LOST], 6),
                "severed_gbps": np.round(found[:, SEVERED], 6),
                "slowdown": pl.Series(np.where(found[:, LOST] > TRACE_GBPS, np.nan, slowdown), nan_to_null=True),
                "slot": np.where(fabric_only | (inner >= worst), found[:, INNER_SLOT], found[:, EDGE_SLOT]),
                "alike": np.bincount(cases.case, minlength=len(worst)),
                "failure": cases.example,
                "kind": cases.kind[cases.example],
            }
        )
        return cls(now, cases, outcomes.cast({"slot": pl.Int64}), notes)

    @property
    def n_failures(self) -> int:
        return len(self.cases.case)

    @cached_property
    def n1_utilization(self) -> float:
        """Load on the busiest link after the worst single failure, or now if no failure raises it."""
        return max(self.now.utilization, float(self.outcomes["utilization"].to_numpy().max(initial=0.0)))

    @cached_property
    def worst_failure(self) -> str | None:
        return next(iter(self.distinct(limit=1)["failure"]), None)

    @cached_property
    def severing_failure(self) -> str | None:
        """The single failure that cuts off most traffic between hosts whose own links stay up, if any does."""
        severing = self.outcomes.filter(pl.col("severed_gbps") > TRACE_GBPS).top_k(1, by=["severed_gbps", "kind"])
        return next(iter(self._named(severing)["failure"]), None)

    @property
    def safe_scale(self) -> float | None:
        """The factor by which all demand can change before a single failure fills a link; None without any load."""
        if self.severing_failure or self.now.severed_gbps:
            return 0.0
        return 1 / self.n1_utilization if self.n1_utilization > 0 else None

    @property
    def verdict(self) -> str:
        """One sentence."""
        between = self.now.fabric_only and self.now.fabric_utilization is not None
        link = "link between switches" if between else "link"
        if self.now.severed_gbps:
            return f"Not N+1 safe: {self.now.severed_gbps:,.0f} Gb/s already has no path between hosts that are up."
        if self.severing_failure:
            return f"Not N+1 safe: losing {self.severing_failure} cuts the fabric in two, whatever the load."
        if self.worst_failure is None or self.safe_scale is None:
            return f"No {link} carries any traffic, so no failure overloads one."
        now, after = self.now.utilization, self.n1_utilization
        if after > now:
            effect = f"losing {self.worst_failure} takes the busiest {link} from {now:.0%} to {after:.0%}"
        else:
            effect = f"the busiest {link} is at {now:.0%}, and no single failure adds to it"
        if after > 1:
            return f"Not N+1 safe: {effect}; demand would have to fall by {1 - self.safe_scale:.0%}."
        return f"N+1 safe: {effect}; demand can grow by {self.safe_scale - 1:.0%}."

    def distinct(self, by: str = "utilization", limit: int | None = None) -> pl.DataFrame:
        """Failures of one kind and outcome as one row: an example, and in `alike` how many it stands for."""
        rows = self.outcomes.group_by("kind", *_OUTCOME, maintain_order=True).agg(
            pl.col("failure", "slot").get(pl.col("failure").arg_min()), pl.col("alike").sum()
        )
        return self._named(_worst_first(rows, by).slice(0, limit))

    def each(self, by: str = "utilization", limit: int | None = None) -> pl.DataFrame:
        """One row a failure. Only the one that was worked out for its case names its busiest link."""
        number = pl.Series(np.arange(self.n_failures))
        rows = self.outcomes[self.cases.case].with_columns(
            slot=pl.when(pl.col("failure") == number).then("slot").otherwise(-1), failure=number
        )
        return self._named(_worst_first(rows, by).slice(0, limit)).drop("alike")

    @cached_property
    def failures(self) -> pl.DataFrame:
        return self.each()

    def _named(self, rows: pl.DataFrame) -> pl.DataFrame:
        cases, topology = self.cases, self.now.traffic.folded.fabric.topology
        kind, element = rows["kind"].to_numpy(), cases.element[rows["failure"].to_numpy()]
        port = np.where(kind < SWITCH, element, -1)
        device = np.where(kind == SWITCH, element, np.where(port < 0, -1, topology.port_device[port]))
        named = rows.with_columns(
            kind=pl.Series(KINDS).gather(kind),
            device=_pick(topology.devices["device"], device),
            port=_pick(topology.ports["port"], port),
            plane=_pick(pl.Series(cases.planes, dtype=pl.String), np.where(kind == PLANE, element, -1)),
            busiest=self._link_names(rows["slot"].to_numpy()),
        )
        return named.select(
            pl.coalesce(pl.format("plane {}", "plane"), pl.format("{}:{}", "device", "port"), "device").alias(
                "failure"
            ),
            *("kind", "device", "port", "plane", *_OUTCOME),
            pl.when(pl.col("slot") == OWN_LINK)
            .then(pl.format("the other links of {}", "device"))
            .when(pl.col("utilization") > 0)
            .then("busiest")
            .alias("busiest"),
            "alike",
        )

    def _link_names(self, slots: Ints) -> pl.Series:
        traffic = self.cases.traffic
        trunks, names = traffic.folded.trunks, traffic.folded.fabric.topology.devices["device"]
        ends = np.full((2, traffic.n_slots + 1), -1)
        ends[:, traffic.trunk_slots], ends[:, traffic.trunk_slots ^ 1] = (trunks.a, trunks.b), (trunks.b, trunks.a)
        near, far = ends[:, np.maximum(slots, -1)]
        return pl.select(pl.format("{} > {}", _pick(names, near), _pick(names, far))).to_series()


def _pick(names: pl.Series, index: Ints) -> pl.Series:
    """The names at these positions; empty at -1."""
    return names.extend_constant(None, 1).gather(np.where(index < 0, len(names), index))


def _worst_first(rows: pl.DataFrame, by: str) -> pl.DataFrame:
    """Among equals, the failure of the most hardware leads. An empty slowdown is a job that stops."""
    keys = list(dict.fromkeys([by, "utilization", "unreachable_gbps", "max_utilization", "kind", "failure"]))
    return rows.sort(keys, descending=[key != "failure" for key in keys], nulls_last=False)


def _rebalanced(cases: Cases, now: Load) -> tuple[Floats, tuple[str, ...]]:
    """The outcomes under adaptive or hashed routing, of as many cases as can be afforded, the worst first."""
    traffic, found = now.traffic, cases.outcomes.copy()
    fabric = traffic.folded.fabric
    rounds = ADAPTIVE_ROUNDS if traffic.routing.split == "adaptive" else 6
    work = rounds * (cases.route_entries + traffic.n_slots + 5_000) + 20 * fabric.topology.n_ports
    judged = found[:, INNER] if now.fabric_only else np.maximum(found[:, INNER], found[:, EDGE])
    outcome = np.ascontiguousarray(np.round(found[:, [INNER, EDGE, LOST]], 6).T).view(np.uint64)
    lookalike, first = numbered(mix(cases.kind[cases.example], *outcome))
    repeat = first[lookalike] != np.arange(len(found))
    chosen = np.lexsort((-found[:, INNER], -judged, repeat))[: max(_FEWEST_CASES, _MOST_WORK // work)]
    for case in chosen:
        kind, element = cases.kind[cases.example[case]], cases.element[cases.example[case]]
        if kind == PLANE:
            broken = fabric.without(planes=[cases.planes[element]])
        else:
            broken = fabric.without_ports(fabric.topology.ports_of(element) if kind == SWITCH else np.array([element]))
        load = Load.of(broken, traffic.demand, traffic.routing)
        found[case, [INNER, EDGE]] = load.fabric_utilization or 0.0, load.max_utilization
    found[:, [INNER_SLOT, EDGE_SLOT]] = -1
    rest = np.setdiff1d(np.arange(len(found)), chosen)
    found[rest] = found[first[lookalike[rest]]]
    if not len(rest):
        return found, ()
    plain = "weighted split, an upper bound" if traffic.routing.by_capacity else "equal split, a lower bound"
    note = (
        f"Only the {len(chosen):,} worst of {len(found):,} cases were worked out with {traffic.routing.split} routing. "
        f"The others take the figure of one that looks alike, or that of the {plain}. --fail works out any one in full."
    )
    return found, (note,)
