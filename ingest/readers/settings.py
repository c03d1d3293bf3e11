"""What users can tell the readers: the `readers` section of the config, and the flags that override it."""

import re
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import polars as pl
from pydantic import AfterValidator, Field, field_validator

from fabricscope.ingest.validation.cells import TimeUnit
from fabricscope.model.http_access import HttpAccess
from fabricscope.model.settings import Duration, Secret, Settings
from fabricscope.model.tables import EVENTS, TABLES
from fabricscope.model.units import MINUTE, SECOND

MB = 1_000_000
SAMPLED = [table for table in TABLES.values() if table.shape == "samples" and table.partition_key == "device"]
_LOG_GROUPS = (
    *(name for name in EVENTS.schema if name not in ("ts_ns", "kind", "source", "repeat")),
    *("duration_ms", "duration_s", "seq_hex", "bus_id", "handle", "peers", "signal"),
)


class PathRule(Settings):
    path: str = Field(min_length=1)
    """A gNMI path with `{port}` and `{queue}` as key values, or a counter's name with `{queue}` inside it."""
    column: str
    """Where its values go, as `table.column`."""
    scale: float = Field(1, gt=0)
    """Turns the source's unit into the column's."""
    queue: int | None = Field(None, ge=0)
    """For a path that names no queue."""
    add: bool = False
    """Summed with the other such counters of the same sample."""
    skip_zero: bool = False
    """Zero means that the feature is off, so it is no reading."""
    stops_at: int | None = Field(None, gt=0)
    """A narrow counter's largest value. Staying there is no reading."""

    @field_validator("column")
    @classmethod
    def _exists(cls, column: str) -> str:
        known = [f"{table.name}.{name}" for table in SAMPLED for name in table.names("counter", "value")]
        if column not in known:
            raise ValueError(f"{column!r} is not one of {', '.join(known)}")
        return column


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _plain_regex(text: str) -> str:
    try:
        pl.Series([""]).str.contains(text)
    except pl.exceptions.PolarsError:
        raise ValueError("not a regular expression without look-around or back-references") from None
    return text


def _with_known_groups(text: str) -> str:
    if unknown := sorted(re.compile(text).groupindex.keys() - _LOG_GROUPS):
        raise ValueError(f"the group {unknown[0]!r} is not one of {', '.join(_LOG_GROUPS)}")
    return text


LogRegex = Annotated[str, Field(min_length=1), AfterValidator(_regex), AfterValidator(_with_known_groups)]
_PartOfLine = Annotated[str, AfterValidator(_plain_regex)]


class LogPattern(Settings):
    kind: str = Field(min_length=1)
    """Of the events that it gives."""
    contains: tuple[Annotated[str, Field(min_length=1)], ...] = Field(min_length=1)
    """Plain text, or several. Only lines that hold one are tried, which is what makes reading quick."""
    match: LogRegex
    """A regular expression, whose named groups fill the columns of `events`. What it covers is the message."""
    about: Literal["device", "job"] = "device"
    """Whether the event belongs to the log's job, or only to a device."""
    source: str = "site"
    """The program that writes such lines."""
    set: tuple[tuple[str, str | int | None], ...] = ()
    """Fixed values of columns, as a mapping."""
    once_for: _PartOfLine | None = None
    """Of lines in a row that agree in the part that this regular expression finds, only the first is kept."""
    last_of: tuple[_PartOfLine, ...] = ()
    """Of a file's lines that agree in the parts that these find, only the last 16 are kept."""

    @field_validator("contains", "last_of", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("set", mode="before")
    @classmethod
    def _columns(cls, value: object) -> object:
        if isinstance(value, dict) and (unknown := value.keys() - _LOG_GROUPS):
            raise ValueError(f"{unknown.pop()!r} is not a column of events that a pattern can fill")
        return tuple(value.items()) if isinstance(value, dict) else value


class Aliases(Settings):
    """From the name in the data to the name in the topology."""

    devices: dict[str, str] = Field(default_factory=dict)
    ports: dict[str, str] = Field(default_factory=dict)
    """A key is `PORT`, or `DEVICE:PORT` for one device only."""
    queues: dict[str, Annotated[int, Field(ge=0, lt=2**31)]] = Field(default_factory=dict)


class ScrapeTarget(Settings):
    url: str = Field(pattern=r"^https?://[\w.:\[\]-]+(/[!-~]*)?$")
    device: str | None = None
    """By default, the URL's host."""


class PrometheusSettings(HttpAccess):
    urls: tuple[str, ...] = ()
    """The servers that the service follows."""
    headers: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], str | Secret] = Field(default_factory=dict)
    """Such as Mimir's X-Scope-OrgID."""
    match: str | None = None
    """Label matchers that every series must pass, such as `cluster="east"`."""
    timeout: Duration = Field(2 * MINUTE, gt=0)
    retries: int = Field(4, ge=0, le=20)
    poll_interval: Duration = Field(10 * SECOND, ge=SECOND // 10)
    delay: Duration = Field(5 * SECOND, ge=0)
    """How long a scrape is given to finish before it is read."""
    overlap: Duration = Field(MINUTE, ge=0)
    """How far each poll reads back, for samples that reached the server late."""
    warm_up: Duration = Field(10 * MINUTE, ge=0)
    """How far back a new store begins."""


class SlurmSettings(Settings):
    source: Literal["sacct", "scontrol"] | None = None
    """The command that the service polls."""
    prefix: tuple[str, ...] = ()
    """What runs the command elsewhere, such as `[ssh, login1]`."""
    poll_interval: Duration = Field(30 * SECOND, ge=SECOND // 10)
    timeout: Duration = Field(MINUTE, gt=0)


class Limits(Settings):
    message_bytes: int = Field(16 * MB, gt=0)
    """Of one Kafka message, one scrape, or one line of a text file."""
    document_bytes: int = Field(1000 * MB, gt=0)
    """Of a JSON document or a file that has to be read whole, once decompressed."""
    pipe_bytes: int = Field(20_000 * MB, gt=0)
    """Of a pipe, which is held in a temporary file while it is read."""
    expansion: int = Field(500, gt=0)
    """Decompressed over compressed size, beyond the first 32 MB."""
    nesting: int = Field(64, gt=0, le=200)
    series: int = Field(2_000_000, gt=0)
    """Distinct counters in other tools' formats: one for each device, port, queue and column."""


class ReaderSettings(Settings):
    topics: tuple[str, ...] = ()
    """Kafka topics that other tools write."""
    scrape: tuple[ScrapeTarget, ...] = ()
    scrape_interval: Duration = Field(15 * SECOND, ge=SECOND // 10)
    prometheus: PrometheusSettings = PrometheusSettings()
    slurm: SlurmSettings = SlurmSettings()
    paths: tuple[PathRule, ...] = ()
    """Tried before the built-in ones."""
    log_patterns: tuple[LogPattern, ...] = ()
    """Lines of logs to keep as events, beside the built-in ones."""
    log_prefixes: tuple[LogRegex, ...] = ()
    """Regular expressions for what stands before a log's messages, with groups such as `device`, `job` and `rank`."""
    aliases: Aliases = Aliases()
    unchanged_after: Duration | None = Field(None, gt=0)
    """The sample interval of a subscription that leaves out unchanged values. They are then filled in."""
    timestamp_unit: TimeUnit | None = None
    timezone: str = "UTC"
    """Of the local times in logs and Slurm's output, such as `Europe/Berlin`."""
    decimal_mark: Literal[".", ","] | None = None
    job: str | None = None
    device: tuple[str, ...] = ()
    """For files that do not say: one for all paths, or one for each. Likewise `interface` and `time`."""
    interface: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    path_pattern: str | None = None
    """Where those stand in a file's path, such as `{device}/{interface}_{time}.txt`."""
    from_time: str | None = Field(None, coerce_numbers_to_str=True)
    """Of files and stores, only the samples from this time are read. Likewise `to_time`, which is included too."""
    to_time: str | None = Field(None, coerce_numbers_to_str=True)
    limits: Limits = Limits()

    @field_validator("device", "interface", "time", "topics", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone; write one such as Europe/Berlin") from None
        return name

    @property
    def relays(self) -> bool:
        return bool(self.topics or self.scrape)
