"""Lines of a log that a collector has wrapped in JSON: journald, Docker, Fluent Bit, Vector, Filebeat and rsyslog."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.logs.stamps import Stamp, stamp_at, stamp_in

_TEXT = ("MESSAGE", "log", "message", "msg")
_TIME = ("__REALTIME_TIMESTAMP", "time", "timestamp", "@timestamp", "date")
_DEVICE = ("_HOSTNAME", "kubernetes.host", "kubernetes.pod_node_name", "hostname", "host.name", "host")
_JOB = ("job", "job_id")
_NAMESPACE = ("kubernetes.namespace_name", "kubernetes.pod_namespace", "kubernetes.namespace")
_JOB_LABEL = (
    "kubernetes.labels.training.kubeflow.org/job-name",
    "kubernetes.labels.jobset.sigs.k8s.io/jobset-name",
)


class Envelope(NamedTuple):
    text: str
    stamp: Stamp | None = None
    device: str | None = None
    job: str | None = None


def is_envelope(record: dict[str, Any]) -> bool:
    """A row of `events` has a message too."""
    return not {"kind", "table"} & record.keys() and any(isinstance(record.get(key), str) for key in _TEXT)


def opened(line: str) -> Envelope | None:
    with suppress(ValueError, RecursionError):
        record = json.loads(line) if line.startswith("{") else None
        return contents(record) if isinstance(record, dict) and is_envelope(record) else None
    return None


def contents(record: dict[str, Any]) -> Envelope:
    time = _first(record, _TIME)
    stamp = stamp_in(time) if time else None
    with suppress(ValueError):
        stamp = stamp or (stamp_at(scalars.timestamp(time)) if time else None)
    return Envelope(_first(record, _TEXT) or "", stamp, _first(record, _DEVICE), _job(record))


def _job(record: dict[str, Any]) -> str | None:
    """On Kubernetes a name is unique only in its namespace, and kube-state-metrics' jobs have both."""
    name, namespace = _first(record, _JOB_LABEL), _first(record, _NAMESPACE)
    return _first(record, _JOB) or (f"{namespace}/{name}" if name and namespace else name)


def _first(record: dict[str, Any], paths: tuple[str, ...]) -> str | None:
    for path in paths:
        value: Any = record
        for key in path.split(".", 2):
            value = value.get(key) if isinstance(value, dict) else None
        if value and isinstance(value, str | int | float):
            return str(value)
    return None
