"""Maintenance windows: what they cover, and when. They go by the wall clock, and live in the store."""

import hashlib
import re
import shlex
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Self

import polars as pl
from pydantic import BeforeValidator, Field, PlainSerializer, field_validator, model_validator

from fabricscope.analytics.detectors.registry import KINDS
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import SILENCES
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.incident import Incident, Kind, Root
from fabricscope.model.settings import Settings, validate
from fabricscope.model.tables import DEVICES, LINKS
from fabricscope.model.topology import Topology
from fabricscope.model.units import format_time, parse_time

_FROM_CONFIG = "config-"
_LATEST_NS = 2**63 - 1

Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


class Scope(Settings):
    """Everything given must match. In `device`, `port` and `job`, a `*` stands for any text."""

    device: Name | None = None
    """A switch, host or server. The ports that face it are covered too."""
    port: Name | None = None
    plane: Name | None = None
    job: Name | None = None
    kind: Kind | None = None
    incident: Name | None = None
    """The id of one incident."""
    all: bool = False
    """Every incident."""

    @field_validator("kind")
    @classmethod
    def _is_known(cls, kind: Kind | None) -> Kind | None:
        if kind is not None and kind not in KINDS:
            raise ValueError(f"expected one of {', '.join(KINDS)}")
        return kind

    @model_validator(mode="after")
    def _says_what(self) -> Self:
        if self.all == bool(self._terms()):
            raise ValueError("give at least one of device, plane, job, kind and incident, or else only all")
        if self.port and not self.device:
            raise ValueError("a port needs its device")
        return self

    def _terms(self) -> dict[str, str]:
        return {name: value for name in Scope.model_fields if isinstance(value := getattr(self, name), str)}

    def __str__(self) -> str:
        return " ".join(f"{name}={shlex.quote(value)}" for name, value in self._terms().items()) or "all"

    @classmethod
    def parse(cls, text: str) -> "Scope":
        """The reverse of `str`: `device=leaf1 port=p3`."""
        try:
            terms = {"all": True} if text == "all" else dict(term.split("=", 1) for term in shlex.split(text))
        except ValueError:
            raise InputError(f"{text!r} is not a scope: write it as device=leaf1 port=p3") from None
        return validate(Scope, terms, "scope")


def _time(value: Any) -> int:
    try:
        ns = parse_time(str(value))
    except InputError as error:
        raise ValueError(str(error)) from None
    if not 0 <= ns <= _LATEST_NS:
        raise ValueError("must lie between the years 1970 and 2261")
    return ns


Time = Annotated[int, BeforeValidator(_time), PlainSerializer(lambda ns: format_time(ns)[:-4], return_type=str)]


class PlannedSilence(Scope):
    """A silence in the config file."""

    start: Time
    end: Time
    reason: Name
    author: Name = "config file"

    @model_validator(mode="after")
    def _lasts(self) -> Self:
        if self.end <= self.start:
            raise ValueError("end must be after start")
        return self


@dataclass(frozen=True)
class Silence:
    id: str
    scope: str
    start_ns: int
    end_ns: int
    reason: str
    author: str | None = None

    def state(self, at_ns: int | None = None) -> str:
        """scheduled, active or expired."""
        at_ns = time.time_ns() if at_ns is None else at_ns
        return "expired" if at_ns >= self.end_ns else "active" if at_ns >= self.start_ns else "scheduled"


class Silences:
    """The silences of a store. Keep one: it re-reads only what has changed. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.RLock()
        self._versions: list[int | None] | None = None
        self._silences: list[Silence] = []
        self._topology: Topology | None = None
        self._reaches: dict[str, _Reach | None] = {}

    def all(self) -> list[Silence]:
        """As they now stand, by start."""
        with self._lock:
            versions = [self._store.version(table.name) for table in (SILENCES, LINKS, DEVICES)]
            if versions != self._versions:
                rows = self._store.read(SILENCES.name).drop_nulls(pl.selectors.exclude("author")).sort("start_ns", "id")
                self._silences = [Silence(**row) for row in rows.iter_rows(named=True)]
                self._versions, self._topology, self._reaches = versions, None, {}
            return self._silences

    def last_known(self) -> list[Silence]:
        """For alerting, which a table that cannot be read must not stop."""
        with suppress(UnavailableError):
            self.all()
        return self._silences

    def covering(
        self, incident: Incident, at_ns: int | None = None, among: Sequence[Silence] | None = None
    ) -> Silence | None:
        """The silence that covers it now, or at `at_ns`; of several, the one that ends last."""
        active = [silence for silence in (self.all() if among is None else among) if silence.state(at_ns) == "active"]
        found = [silence for silence in active if (reach := self._reach(silence.scope)) and reach.covers(incident)]
        return max(found, key=lambda silence: silence.end_ns, default=None)

    def add(
        self, scope: Scope, duration_ns: int, reason: str, start_ns: int | None = None, author: str | None = None
    ) -> Silence:
        now = time.time_ns()
        start_ns = now if start_ns is None else start_ns
        end_ns = start_ns + duration_ns
        if duration_ns <= 0 or end_ns <= now:
            raise InputError("a silence must end in the future, and after it starts")
        if start_ns < 0 or end_ns > _LATEST_NS:
            raise InputError("a silence must lie between the years 1970 and 2261")
        if not reason.strip():
            raise InputError("a silence needs a reason, for whoever finds it later")
        silence = Silence(uuid.uuid4().hex[:8], str(scope), start_ns, end_ns, reason, author)
        self._write([silence])
        return silence

    def expire(self, silence_id: str) -> Silence:
        """Ends it now. Incidents that it covered and that are still open then alert."""
        silence = next((one for one in self.all() if one.id == silence_id), None)
        if silence is None:
            raise InputError(f"there is no silence {silence_id!r}; `fabricscope silence list` shows them")
        if silence_id.startswith(_FROM_CONFIG) and silence.state() != "expired":
            raise InputError(f"{silence_id} comes from the config file: remove it there and restart the service")
        self._write([ended := _ended(silence)])
        return ended

    def plan(self, planned: Sequence[PlannedSilence]) -> None:
        """Records the config file's silences, and ends those that it no longer has."""
        wanted = {}
        for one in planned:
            fields = (str(one), one.start, one.end, one.reason)
            silence_id = _FROM_CONFIG + hashlib.sha256(repr(fields).encode()).hexdigest()[:8]
            wanted[silence_id] = Silence(silence_id, *fields, one.author)
        dropped = [_ended(one) for one in self.last_known() if one.id.startswith(_FROM_CONFIG) and one.id not in wanted]
        self._write([*wanted.values(), *dropped])

    def names_unknown_place(self, scope: Scope) -> bool:
        """Whether the store has a topology, and the scope's device, port or plane is nowhere in it."""
        reach = self._reach(str(scope))
        return bool(reach and reach.names_place and self._cabling().n_ports and not (reach.devices or reach.ports))

    def _write(self, silences: list[Silence]) -> None:
        if silences:
            self._store.upsert(SILENCES.name, pl.DataFrame(map(asdict, silences), schema=SILENCES.schema))

    def _cabling(self) -> Topology:
        with self._lock:
            self._topology = self._topology or self._store.topology()
            return self._topology

    def _reach(self, text: str) -> "_Reach | None":
        with self._lock:
            if text not in self._reaches:
                try:
                    scope = Scope.parse(text)
                    self._reaches[text] = _Reach(scope, self._cabling() if scope.device or scope.plane else None)
                except (InputError, UnavailableError):
                    return None  # A newer release's scope, or unreadable links. Alerting is the safer mistake.
            return self._reaches[text]


def _ended(silence: Silence) -> Silence:
    now = time.time_ns()
    return replace(silence, start_ns=min(silence.start_ns, now), end_ns=min(silence.end_ns, now))


def _pattern(wildcard: str) -> str:
    """Reads the same to Python's regular expressions and to polars'."""
    return "(?s)^" + "".join(".*" if char == "*" else f"\\U{ord(char):08x}" for char in wildcard) + "$"


def _matches(wildcard: str | None, name: str | None) -> bool:
    return wildcard is None or (name is not None and re.fullmatch(_pattern(wildcard), name) is not None)


class _Reach:
    """A scope laid on the topology."""

    def __init__(self, scope: Scope, topology: Topology | None) -> None:
        self._scope, self.names_place = scope, topology is not None
        self.devices: set[str] = set()
        self.ports: set[tuple[str, str]] = set()
        self._hosts_behind: set[str] = set()
        if topology is None:
            return
        chosen = pl.col("plane") == scope.plane if scope.plane else pl.col("device").is_not_null()
        if scope.device:
            chosen &= pl.any_horizontal(pl.col("device", "node").str.contains(_pattern(scope.device)))
        drained = topology.devices.select(chosen.fill_null(False)).to_series().to_numpy()
        near = drained[topology.port_device]
        if scope.port:
            near &= topology.ports["port"].str.contains(_pattern(scope.port)).to_numpy()
        else:
            self.devices = set(topology.devices["device"].filter(drained))
        ports = near.nonzero()[0]
        self.ports = {*topology.ports[ports].iter_rows(), *topology.ports[ports ^ 1].iter_rows()}
        peers = topology.peer_device[ports]
        self._hosts_behind = set(topology.devices["device"].gather(peers[topology.is_host[peers]]))

    def covers(self, incident: Incident) -> bool:
        scope = self._scope
        return (
            scope.incident in (None, incident.id)
            and scope.kind in (None, incident.kind)
            and _matches(scope.job, incident.root.job)
            and (not self.names_place or self._covers_place(incident.root, incident.layer))
        )

    def _covers_place(self, root: Root, layer: str) -> bool:
        scope = self._scope
        named = _matches(scope.device, root.device) and _matches(scope.port, root.port)
        if (named and scope.plane in (None, root.plane)) or root.device in self.devices:
            return True
        if root.port:
            return (root.device, root.port) in self.ports
        # A host goes quiet or slow with its switch. A neighbouring switch that fails, or a slow GPU, is news.
        return root.device in self._hosts_behind and layer not in ("compute", "application")
