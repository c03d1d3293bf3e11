"""The detectors that run, and their kinds: each file beneath this folder, and those of installed packages."""

from importlib import import_module
from importlib.metadata import entry_points
from pkgutil import walk_packages
from typing import Any

from fabricscope.analytics import detectors
from fabricscope.analytics.detectors.finding import Detector, Family, FaultKind
from fabricscope.model.incident import Kind

_FILES = [import_module(one.name) for one in walk_packages(detectors.__path__, f"{detectors.__name__}.")]
DETECTORS: tuple[Detector[Any], ...] = (
    *(file.DETECTOR for file in _FILES if hasattr(file, "DETECTOR")),
    *(point.load() for point in entry_points(group="fabricscope.detectors")),
)
_RULE = FaultKind("rule", 200)
KINDS = {kind.name: kind for kind in (*(kind for detector in DETECTORS for kind in detector.kinds), _RULE)}


def kind_of(name: Kind) -> FaultKind:
    """A stored incident may be of a kind whose detector has been removed."""
    return KINDS.get(name, _RULE)


def precedence(name: Kind) -> float:
    return kind_of(name).precedence


def _family(family: Family) -> frozenset[Kind]:
    return frozenset(name for name, kind in KINDS.items() if family in kind.families)


FABRIC, OUTAGES, STOPPAGES = _family("fabric"), _family("outage"), _family("stoppage")
CONGESTION, OF_CABLES, OF_JOBS = _family("congestion"), _family("cable"), _family("job")


def are_related(one: Kind, other: Kind) -> bool:
    """Whether they may be two faces of one sick part."""
    families = OF_CABLES, STOPPAGES, CONGESTION, ("hang", "tail_latency")
    return one == other or any(one in family and other in family for family in families)
