"""One counter's value, from the source's spelling and unit to its column's."""

import re
from decimal import Decimal
from typing import Any

import polars as pl

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.metrics.paths import Target
from fabricscope.model.tables import GPUS

_PCI = re.compile(r"([0-9a-f]{1,8}):([0-9a-f]{2}):([0-9a-f]{2})(?:\.\d)?", re.IGNORECASE)
LARGEST = 2**63 - 1
SATURATED = 2**32 - 1


def converted(given: Any, target: Target, previous: Any) -> Any:
    """In the column's unit, or None if there is no reading. Raises ValueError with what is wrong with it."""
    rule, full = target.rule, target.rule.stops_at or SATURATED
    if type(given) is str and given.isdecimal() and len(given) < 19:
        given = int(given)
    if type(given) is int and type(target.column.dtype) is pl.Int64 and given != full and rule.scale % 1 == 0:
        if 0 <= (value := given * int(rule.scale)) < LARGEST and (given or not rule.skip_zero):
            return value
    elif type(target.column.dtype) is pl.Boolean:
        flag = scalars.number(given) if target.table.name == GPUS.name else None
        return scalars.state(given) if flag is None else flag != 0
    elif target.column.unit == "PCI":
        address = _PCI.fullmatch(str(given))
        return int("".join(address.groups()), 16) if address else None
    elif target.column.unit == "Gb/s" and isinstance(given, str) and re.search("(?i)[a-df-z]", given):
        return scalars.gbps(given)
    return _measured(scalars.number(given), target, previous)


def _measured(number: int | Decimal | None, target: Target, previous: Any) -> int | float | None:
    scale = target.rule.scale
    if number is None or (number == 0 and target.rule.skip_zero):
        return None
    if number < 0:
        raise ValueError("is negative")
    exact = number * (int(scale) if scale == int(scale) else Decimal(str(scale)))
    if exact >= LARGEST:
        raise ValueError("is 2^63 - 1 or more")
    if type(target.column.dtype) is pl.Float64:
        return float(exact)
    value = round(exact)
    # InfiniBand's narrow counters stick at their maximum, so a flat maximum is no reading.
    full = target.rule.stops_at or SATURATED
    return None if number == full and value == previous and target.column.role == "counter" else value
