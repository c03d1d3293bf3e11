"""What is known of a load when the telemetry does not settle the demand."""

import math
from dataclasses import dataclass

from fabricscope.analytics.capacity.workload.demand import Demand

MEASURE, WAIT = "Collect collective timings and the counters of uplinks", "Ask about a time when they were sending"


@dataclass(frozen=True, eq=False)
class Doubt:
    reason: str
    least: Demand
    most: Demand | None
    """None if nothing bounds it."""
    remedy: str = MEASURE


@dataclass(frozen=True)
class Bounds:
    """Of a utilisation. They are equal where the demand is known."""

    least: float
    most: float
    reason: str | None = None
    remedy: str = MEASURE

    def within(self, limit: float) -> bool | None:
        """None if that is not known."""
        return True if self.most <= limit else False if self.least > limit else None

    def figure(self, limit: float) -> float | None:
        """One number for a gauge: the bound that settles which side of the limit the load is on, if either does.

        They are compared in whole percents, as a link that is exactly full measures a little above or below.
        """
        return self.most if round(self.most, 2) <= limit else self.least if round(self.least, 2) > limit else None

    @property
    def _is_floor(self) -> bool:
        return math.isinf(self.most) and bool(round(self.least, 2))

    @property
    def span(self) -> str:
        if math.isinf(self.most):
            return f"{self.least:.0%} or more" if self._is_floor else "an unknown load"
        least, most = f"{self.least:.0%}", f"{self.most:.0%}"
        return most if least == most else f"{least} to {most}"

    @property
    def explained(self) -> str:
        """The rest of a sentence that gives the span, and how to narrow it."""
        why = ". That is only a floor, as" if self._is_floor else ", as"
        return f"{self.span}{why} {self.reason}. {self.remedy}, or give `whatif` the demand with --demand or --load."

    def to_json(self) -> dict[str, float | None]:
        return {"least": self.least, "most": None if math.isinf(self.most) else self.most}
