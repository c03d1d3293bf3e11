"""Failure-state load: what each link carries after failures, which failure hurts most, and how much room is left."""

from analytics.capacity.drain import drain_verdict
from analytics.capacity.load import Load
from analytics.capacity.paths import Routing
from analytics.capacity.ranking import Ranking
from analytics.capacity.study import Study
from analytics.capacity.watch import CapacitySettings, CapacityWatch, Outlook

__all__ = ["CapacitySettings", "CapacityWatch", "Load", "Outlook", "Ranking", "Routing", "Study", "drain_verdict"]
