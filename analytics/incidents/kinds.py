"""Families of faults that behave alike."""

from fabricscope.model.incident import Kind

OUTAGES: frozenset[Kind] = frozenset({"plane_down", "switch_down", "link_flap", "link_down"})
STOPPAGES: frozenset[Kind] = frozenset({"pause_storm", "pause_deadlock", "slow_receiver"})
CONGESTION: frozenset[Kind] = frozenset({"slow_link", "class_interference", "incast", "overload", "ecmp_collision"})
FABRIC: frozenset[Kind] = OUTAGES | STOPPAGES | CONGESTION | {"corruption", "plane_imbalance", "lossless_drop"}
OF_JOBS: frozenset[Kind] = frozenset({"straggler", "hang", "tail_latency"})
OF_CABLES: frozenset[Kind] = frozenset({"link_flap", "link_down", "corruption", "slow_link"})


def are_related(one: Kind, other: Kind) -> bool:
    """Whether they may be two faces of one sick part."""
    return one == other or any(one in family and other in family for family in (OF_CABLES, STOPPAGES, CONGESTION))
