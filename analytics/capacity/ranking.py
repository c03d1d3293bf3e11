"""Every single failure, worst first."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.cases import KINDS, PLANE, SWITCH, Cases, single_failures
from fabricscope.analytics.capacity.load import DIGITS, RISE, TRACE_GBPS, Load, communication_share, slowdown_of
from fabricscope.analytics.capacity.routing.rebalanced import rebalanced
from fabricscope.analytics.capacity.routing.sweep import EDGE, EDGE_SLOT, INNER, INNER_SLOT, LOST, OWN_LINK, SEVERED
from fabricscope.analytics.capacity.routing.trunks import mix, numbered
from fabricscope.analytics.capacity.stoppages import jobs_stopped
from fabricscope.analytics.capacity.workload.bounds import Bounds
from fabricscope.model.topology import Ints

_OUTCOME = ("utilization", "max_utilization", "unreachable_gbps", "severed_gbps", "slowdown", "jobs_stopped")
HARM = "jobs_stopped"
"""The order by jobs stopped, then traffic lost, then load."""


@dataclass(frozen=True, eq=False)
class Ranking:
    now: Load
    """Before any further failure."""
    cases: Cases
    outcomes: pl.DataFrame
    """One row a case."""
    notes: tuple[str, ...]
    doubted: Bounds | None = None
    """Of `n1_utilization`, as the study knows them."""

    @classmethod
    def of(cls, now: Load) -> "Ranking":
        cases, notes = _worked_out(now)
        cases, stopped = _split_by_jobs(cases, jobs_stopped(cases, now))
        found, demand = cases.outcomes, now.traffic.demand
        inner, worst = np.round(found[:, INNER], DIGITS), np.round(np.maximum(found[:, INNER], found[:, EDGE]), DIGITS)
        fabric_only = now.fabric_only and now.fabric_utilization is not None
        slowdown = slowdown_of(worst.astype(np.float64), now.max_utilization, communication_share(demand))
        outcomes = pl.DataFrame(
            {
                "utilization": inner if fabric_only else worst,
                "max_utilization": worst,
                "unreachable_gbps": np.round(now.unreachable_gbps + found[:, LOST], 6),
                "severed_gbps": np.round(found[:, SEVERED], 6),
                "slowdown": pl.Series(np.where(stopped > 0, np.nan, slowdown), nan_to_null=True),
                "jobs_stopped": pl.Series(stopped if now.fabric.placed else [None] * len(stopped), dtype=pl.Int64),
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
        worst = self.outcomes.filter(pl.col("utilization") == pl.max("utilization"))
        return next(map(self.cases.name, _worst_first(worst, "utilization")["failure"][:1]), None)

    @cached_property
    def severing_failure(self) -> str | None:
        """The single failure that cuts off most traffic between hosts whose own links stay up, if any does."""
        severing = self.outcomes.filter(pl.col("severed_gbps") > TRACE_GBPS).top_k(1, by=["severed_gbps", "kind"])
        return next(map(self.cases.name, severing["failure"]), None)

    @property
    def bounds(self) -> Bounds:
        return self.doubted or Bounds(self.n1_utilization, self.n1_utilization)

    @property
    def safe(self) -> bool | None:
        """Whether no single failure overloads a link or cuts the fabric; None if the demand leaves that open."""
        return False if self.severing_failure or self.now.severed_gbps else self.bounds.within(1)

    @property
    def stopping(self) -> int:
        """How many single failures stop a job."""
        return int(self.outcomes.filter(pl.col("slowdown").is_null())["alike"].sum())

    @property
    def safe_scale(self) -> float | None:
        """The factor by which all demand can change before a single failure fills a link; None if not known."""
        if self.severing_failure or self.now.severed_gbps:
            return 0.0
        after = self.bounds.most if self.safe else self.n1_utilization
        return 1 / after if after > 0 and self.safe is not None else None

    @property
    def verdict(self) -> str:
        """A headline, a colon and its grounds."""
        between = self.now.fabric_only and self.now.fabric_utilization is not None
        link, bounds = "link between switches" if between else "link", self.bounds
        if self.now.severed_gbps:
            return f"Not N+1 safe: {self.now.severed_gbps:,.0f} Gb/s already has no path between hosts that are up."
        if self.severing_failure:
            return f"Not N+1 safe: losing {self.severing_failure} cuts the fabric in two, whatever the load."
        now, after = self.now.utilization, self.n1_utilization
        cause = f"losing {self.worst_failure}" if after > now else "any single failure"
        if self.safe is None:
            return f"N+1 headroom is unknown: after {cause} the busiest {link} would be at {bounds.explained}"
        if self.worst_failure is None or self.safe_scale is None:
            return f"No {link} carries any traffic, so no failure overloads one."
        if bounds.reason:
            effect = f"after {cause} the busiest {link} would be at {bounds.span}"
        elif after > now:
            effect = f"{cause} takes the busiest {link} from {now:.0%} to {after:.0%}"
        else:
            effect = f"the busiest {link} is at {now:.0%}, and no single failure adds to it"
        if self.safe:
            growth = f"by {self.safe_scale - 1:.0%}{' or more' * bool(bounds.reason)}"
            return f"N+1 safe: {effect}; demand can grow {growth if self.safe_scale < 100 else 'a hundredfold'}."
        fall = "" if bounds.reason else f"; demand would have to fall by {1 - self.safe_scale:.0%}"
        return f"Not N+1 safe: {effect}{fall}."

    def most_harmful(self, limit: int) -> pl.DataFrame:
        """As `distinct`, without the failures that do nothing. Each kind has its share of the rows."""
        raises = [pl.col(name) > getattr(self.now, name) + RISE for name in ("utilization", "max_utilization")]
        rows = _worst_first(self._alike().filter(pl.any_horizontal(pl.col("slowdown").is_null(), *raises)), HARM)
        # The thousands of host links that each stop a job would otherwise hide every failure that overloads a link.
        turn = pl.int_range(pl.len()).over("kind", pl.col("slowdown").is_null())
        return self._named(_worst_first(rows.sort(turn, maintain_order=True).head(limit), HARM))

    def distinct(self, by: str = "utilization", limit: int | None = None) -> pl.DataFrame:
        """Failures of one kind and outcome as one row: an example, and in `alike` how many it stands for."""
        return self._named(_worst_first(self._alike(), by).slice(0, limit))

    def _alike(self) -> pl.DataFrame:
        return self.outcomes.group_by("kind", *_OUTCOME, maintain_order=True).agg(
            pl.col("failure", "slot").get(pl.col("failure").arg_min()), pl.col("alike").sum()
        )

    def each(self, by: str = "utilization", limit: int | None = None) -> pl.DataFrame:
        """One row a failure. Only the one that was worked out for its case names its busiest link."""
        number = pl.Series(np.arange(self.n_failures))
        rows = self.outcomes[self.cases.case].with_columns(
            slot=pl.when(pl.col("failure") == number).then("slot").otherwise(-1), failure=number
        )
        return self._named(_worst_first(rows, by).slice(0, limit)).drop("alike")

    def _named(self, rows: pl.DataFrame) -> pl.DataFrame:
        cases, topology = self.cases, self.now.traffic.folded.fabric.topology
        kind, element = rows["kind"].to_numpy(), cases.element[rows["failure"].to_numpy()]
        port = np.where(kind < SWITCH, element, -1)
        device = np.where(kind == SWITCH, element, np.where(port < 0, -1, topology.port_device[port]))
        named = rows.with_columns(
            kind=pl.Series(KINDS).gather(kind),
            device=_pick(topology.devices["device"], device),
            port=_pick(topology.port_names, np.where(port < 0, -1, topology.port_code[port])),
            plane=_pick(pl.Series(cases.planes, dtype=pl.String), np.where(kind == PLANE, element, -1)),
            busiest=self._link_names(rows["slot"].to_numpy()),
        )
        return named.select(
            pl.coalesce(pl.format("plane {}", "plane"), pl.format("{}:{}", "device", "port"), "device").alias(
                "failure"
            ),
            *("kind", "device", "port", "plane", *_OUTCOME[:-1]),
            pl.when(pl.col("slot") == OWN_LINK)
            .then(pl.format("the other links of {}", "device"))
            .when(pl.col("utilization") > 0)
            .then("busiest")
            .alias("busiest"),
            "alike",
            "jobs_stopped",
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
    first = [by, "unreachable_gbps"] if by == HARM else [by]
    keys = list(dict.fromkeys([*first, "utilization", "unreachable_gbps", "max_utilization", "kind", "failure"]))
    return rows.sort(keys, descending=[key != "failure" for key in keys], nulls_last=False)


def n1_utilization(now: Load) -> float:
    """That one figure of a ranking, at less cost."""
    found = _worked_out(now)[0].outcomes
    judged = found[:, INNER if now.fabric_only and now.fabric_utilization is not None else [INNER, EDGE]]
    return max(now.utilization, round(float(judged.max(initial=0.0)), DIGITS))


def _worked_out(now: Load) -> tuple[Cases, tuple[str, ...]]:
    routing = now.traffic.routing
    cases = single_failures(now.fabric, now.traffic.demand, routing.plain)
    return (cases, ()) if routing.plain == routing else rebalanced(cases, now)


def _split_by_jobs(cases: Cases, stopped: Ints) -> tuple[Cases, Ints]:
    """Failures that are alike for the traffic may stop different jobs. Also returns how many each new case stops."""
    others = np.flatnonzero(stopped != stopped[cases.example][cases.case])
    number, first = numbered(mix(cases.case[others], stopped[others]))
    case, example = cases.case.copy(), np.concatenate([cases.example, others[first]])
    case[others] = len(cases.example) + number
    outcomes = cases.outcomes[cases.case[example]]
    outcomes[len(cases.example) :, [INNER_SLOT, EDGE_SLOT]] = -1
    return replace(cases, case=case, example=example, outcomes=outcomes), stopped[example]
