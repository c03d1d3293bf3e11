"""Jobs and their placement on Kubernetes, from the series of kube-state-metrics."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.model.tables import JOBS, PLACEMENT
from fabricscope.model.topology import natural_key
from fabricscope.model.units import SECOND

_GPU_RESOURCES = ("nvidia_com_gpu", "amd_com_gpu")
POD_METRICS = {
    "kube_pod_info": "",
    "kube_pod_labels": "",
    "kube_pod_start_time": "",
    "kube_pod_completion_time": "",
    "kube_pod_status_phase": 'phase="Failed"',
    "kube_pod_container_resource_requests": f'resource=~"{"|".join(_GPU_RESOURCES)}"',
}
"""Each with a matcher for the series that are of use."""

# The labels that together name a pod's job. Without them, what created the pod does.
_JOB_LABELS = (
    ("label_jobset_sigs_k8s_io_jobset_name",),
    ("label_training_kubeflow_org_job_name",),
    ("label_leaderworkerset_sigs_k8s_io_name", "label_leaderworkerset_sigs_k8s_io_group_index"),
)
_ATTEMPT = "label_jobset_sigs_k8s_io_restart_attempt"
_TRAINING_KINDS = ("PyTorchJob", "MPIJob", "JAXJob", "TFJob")
_INDEX = re.compile(r"-(\d{1,4})(?:-[a-z0-9]{5})?$")
_MOST_GPUS_A_POD = 1024
# Longer than two of the slowest usual scrapes.
_GONE_AFTER_NS = 150 * SECOND


@dataclass
class _Pod:
    namespace: str
    name: str
    reading: InputReading
    labels: dict[str, str] = field(default_factory=dict)
    gpus: dict[str, int] = field(default_factory=dict)
    """By container."""
    placed_ns: int | None = None
    """When it was first seen on a node."""
    start_ns: int | None = None
    end_ns: int | None = None
    seen_ns: int = 0
    failed: bool = False
    slot: int | None = None
    """Its place among the job's pods. Like its start, it stays once rows have been given."""

    @property
    def labelled_job(self) -> str | None:
        named = (keys for keys in _JOB_LABELS if all(map(self.labels.get, keys)))
        return next(("-".join(self.labels[key] for key in keys) for keys in named), None)

    @property
    def job(self) -> str:
        owner = self.labels.get("created_by_name", "<none>")
        return self.labelled_job or (self.name if owner == "<none>" else owner)


class Pods:
    """Each `finish` gives the rows of the jobs that have changed since the last."""

    def __init__(self) -> None:
        self._pods: dict[tuple[str, str, str], _Pod] = {}
        self._given: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
        self._newest_ns = 0
        self._counts_gpus = False

    def see(self, reading: InputReading, labels: Mapping[str, str], first_ns: int, last_ns: int, value: str) -> None:
        """One series over a stretch of time, with its last value."""
        # Without honor_labels, Prometheus renames the labels that its target has too.
        namespace, name, node = (
            labels.get(f"exported_{key}") or labels.get(key) for key in ("namespace", "pod", "node")
        )
        if not namespace or not name:
            raise ValueError("it names no pod")
        pod = self._pods.setdefault((namespace, name, labels.get("uid", "")), _Pod(namespace, name, reading))
        pod.seen_ns, self._newest_ns = max(pod.seen_ns, last_ns), max(self._newest_ns, last_ns)
        metric, number = labels["__name__"].removeprefix("kube_pod_"), scalars.number(value)
        if metric == "labels":
            pod.labels |= {key: text for key, text in labels.items() if key.startswith("label_")}
        elif metric == "info" and node:
            pod.labels |= {key: text for key, text in labels.items() if key.startswith("created_by")} | {"node": node}
            pod.placed_ns = min(pod.placed_ns or first_ns, first_ns)
        elif not number:
            return
        elif metric == "start_time" and pod.slot is None:
            pod.start_ns = scalars.timestamp(value)
        elif metric == "completion_time":
            pod.end_ns = scalars.timestamp(value)
        elif labels.get("phase") == "Failed":
            pod.failed = True
        elif labels.get("resource") in _GPU_RESOURCES and 0 < number <= _MOST_GPUS_A_POD:
            pod.gpus[labels.get("container", "")], self._counts_gpus = int(number), True

    def finish(self) -> None:
        jobs: dict[tuple[str, str, str], list[_Pod]] = {}
        for pod in self._pods.values():
            if pod.placed_ns and self._trains(pod):
                jobs.setdefault((pod.namespace, pod.job, pod.labels.get(_ATTEMPT, "")), []).append(pod)
        for key, pods in jobs.items():
            self._give(key, sorted(pods, key=lambda pod: natural_key(pod.name)))
        for reading in {pods[0].reading for pods in jobs.values()}:
            reading.flush()
        running = {key: pods for key, pods in jobs.items() if not all(map(self._is_gone, pods))}
        kept = {id(pod) for pods in running.values() for pod in pods}
        self._pods = {key: pod for key, pod in self._pods.items() if id(pod) in kept or not self._is_gone(pod)}
        self._given = {key: rows for key, rows in self._given.items() if key in running}

    def _trains(self, pod: _Pod) -> bool:
        if self._counts_gpus:
            return bool(pod.gpus)
        return bool(pod.labelled_job) or pod.labels.get("created_by_kind") in _TRAINING_KINDS

    def _is_gone(self, pod: _Pod) -> bool:
        return self._newest_ns - pod.seen_ns > _GONE_AFTER_NS

    def _end_ns(self, pod: _Pod) -> int | None:
        return pod.end_ns or (pod.seen_ns if self._is_gone(pod) else None)

    def _give(self, key: tuple[str, str, str], pods: list[_Pod]) -> None:
        (namespace, name, attempt), reading = key, pods[0].reading
        self._seat(pods)
        job, width = f"{namespace}/{name}", max(sum(pod.gpus.values()) or 1 for pod in pods)
        ends = [self._end_ns(pod) for pod in pods]
        ranks = [
            {
                "rank": (pod.slot or 0) * width + gpu,
                "start_ns": pod.start_ns,
                "end_ns": end_ns,
                "host": pod.labels["node"],
            }
            for pod, end_ns in zip(pods, ends, strict=True)
            for gpu in range(sum(pod.gpus.values()) or 1)
        ]
        if ranks == self._given.get(key):
            return
        self._given[key] = ranks
        for rank in ranks:
            reading.row(PLACEMENT, job=job, assumed=True, **rank)
        state = "FAILED" if any(pod.failed for pod in pods) else "COMPLETED" if all(p.end_ns for p in pods) else "ENDED"
        reading.row(
            JOBS,
            job=job,
            attempt=attempt or None,
            name=name,
            user=namespace,
            state=state if all(ends) else "RUNNING",
            start_ns=min(pod.start_ns or 0 for pod in pods),
            end_ns=max(filter(None, ends)) if all(ends) else None,
            gpus=len({rank["rank"] for rank in ranks}) if self._counts_gpus else None,
        )

    def _seat(self, pods: list[_Pod]) -> None:
        """By the index in a pod's name, so that a reader that starts again seats it as before."""
        has_master = any("-master-" in pod.name for pod in pods)
        seated = {slot: [pod for pod in pods if pod.slot == slot] for slot in {pod.slot for pod in pods} - {None}}
        for pod in (pod for pod in pods if pod.slot is None):
            pod.start_ns, index = pod.start_ns or pod.placed_ns, _INDEX.search(pod.name)
            wanted = (int(index[1]) if index else 0) + (has_master and "-worker-" in pod.name)
            free = (
                slot for slot in count(wanted) if not any(self._overlap(pod, other) for other in seated.get(slot, ()))
            )
            pod.slot = next(free)
            seated.setdefault(pod.slot, []).append(pod)

    def _overlap(self, one: _Pod, other: _Pod) -> bool:
        """A pod that takes another's name replaces it."""
        last_start_ns = max(one.start_ns or 0, other.start_ns or 0)
        return one.name != other.name and all((pod.end_ns or pod.seen_ns) >= last_start_ns for pod in (one, other))
