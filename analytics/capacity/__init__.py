"""Failure-state load: what each link carries after failures, which failure hurts most, and how much room is left."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fabricscope.analytics.capacity.settings import CapacitySettings, Routing

if TYPE_CHECKING:
    from fabricscope.analytics.capacity.load import Load
    from fabricscope.analytics.capacity.ranking import Ranking
    from fabricscope.analytics.capacity.study import Study

__all__ = ["CapacitySettings", "Load", "Ranking", "Routing", "Study"]


def __getattr__(name: str) -> Any:
    """Imports the rest when it is asked for. SciPy and DuckDB would otherwise slow the start of every command."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.lower()}"), name)
