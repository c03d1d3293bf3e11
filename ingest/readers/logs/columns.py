"""Turns the groups of a pattern into columns of `events`. A number that is garbled or out of range is unknown."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from fabricscope.ingest.readers.reading import safe_text
from fabricscope.ingest.validation.rows import op_name
from fabricscope.model.schema import INTEGER
from fabricscope.model.tables import EVENTS
from fabricscope.model.units import MS, SECOND

_LONGEST_TEXT = 400
_SIGNALLED = 128
_DECIMAL = re.compile(r"\d{1,9}(\.\d*)?", re.ASCII)
_HEX = re.compile(r"[\da-fA-F]{1,15}", re.ASCII)


def _number(text: str) -> int | None:
    """PyTorch counts from 1, and writes -1 for none yet."""
    return int(text) if text.isdigit() and text.isascii() and len(text) < 19 else 0 if text == "-1" else None


def _text(text: str) -> str:
    return safe_text(text.strip()[:_LONGEST_TEXT])


def _elements(shape: str) -> int | None:
    sides = [_number(side.strip()) for side in shape.split(",")[:32]]
    return None if None in sides else _number(str(prod(side or 0 for side in sides)))


def _duration(unit_ns: int) -> Callable[[str], int | None]:
    return lambda text: round(float(text) * unit_ns) if _DECIMAL.fullmatch(text) else None


def _pci(address: str) -> str:
    address = _text(address).lower().partition(".")[0].rstrip(":")
    return address[-10:] if address.count(":") > 1 else f"0000:{address}"


def _bus_id(digits: str) -> str:
    """NCCL writes a PCI address as one number."""
    digits = digits.zfill(9)
    return _pci(f"{digits[-9:-5]}:{digits[-5:-3]}:{digits[-3:-1]}")


# By a group's name: its column, and how its text is read.
_GROUPS: dict[str, tuple[str, Callable[[str], Any]]] = {
    **{name: (name, _number if dtype == INTEGER else _text) for name, dtype in EVENTS.schema.items()},
    "elements": ("elements", _elements),
    "op": ("op", lambda text: op_name(_text(text)).strip("_")),
    "pci": ("pci", _pci),
    "bus_id": ("pci", _bus_id),
    "duration_ms": ("duration_ns", _duration(MS)),
    "duration_s": ("duration_ns", _duration(SECOND)),
    "seq_hex": ("seq", lambda text: int(text, 16) if _HEX.fullmatch(text) else None),
    "peers": ("n_ranks", lambda text: None if (peers := _number(text)) is None else peers + 1),
}


def as_columns(fields: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in fields.items():
        if name in _GROUPS:
            column, read = _GROUPS[name]
            row[column] = None if value is None else read(str(value))
    if "signal" in fields and row.get("code"):
        row["code"] += _SIGNALLED
    return row
