"""Slurm and Kubernetes, as far as draining a node goes. Neither ends a job that is running there."""

import json
import re
import subprocess
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Any, NamedTuple, Protocol

from fabricscope.analytics.alerts.draining.settings import DrainSettings
from fabricscope.analytics.alerts.notice import DeliveryError
from fabricscope.model.topology import without_domain

_TIMEOUT_S = 30
# Nothing in it is an option, a list of hosts or a path, nor means anything to the shell behind a prefix such as ssh.
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,252}")
_MANAGER, _ANNOTATION = "fabricscope", "fabricscope/cordoned-for"


class Node(NamedTuple):
    name: str
    """As the scheduler spells it."""
    reason: str | None
    """Why it takes no jobs; empty if nobody has said. None while it is in service."""
    version: str = ""


class Scheduler(Protocol):
    """Each call raises `DeliveryError` if it fails."""

    def node(self, name: str) -> Node | None:
        """The one node of exactly this name."""

    def drain(self, node: Node, reason: str) -> None: ...

    def resume(self, node: Node) -> None: ...


def find(scheduler: Scheduler, name: str) -> Node | None:
    """By a name from telemetry, which may have a domain that the scheduler leaves out."""
    if not _PLAIN.fullmatch(name):
        return None
    return next(filter(None, map(scheduler.node, dict.fromkeys((name, without_domain(name))))), None)


class Slurm:
    def __init__(self, settings: DrainSettings) -> None:
        self._prefix = settings.prefix

    def node(self, name: str) -> Node | None:
        if name.upper() == "ALL":  # to Slurm, every node
            return None
        shown = self._scontrol("-a", "show", "node", name, unless=f"Node {name} not found")
        state = re.search(r"^\s+State=(\S+)", shown, re.MULTILINE)
        if re.findall(r"^NodeName=(\S+)", shown, re.MULTILINE) != [name] or not state:
            return None
        reason = re.search(r"^\s+Reason=(.*?)(?: \[[^][]*\])?$", shown, re.MULTILINE)
        is_out = re.search("DRAIN|DOWN|FAIL", state[1])
        return Node(name, (reason[1] if reason else "") if is_out else None)

    def drain(self, node: Node, reason: str) -> None:
        self._scontrol("update", f"NodeName={node.name}", "State=DRAIN", f"Reason={reason}")

    def resume(self, node: Node) -> None:
        """RESUME would also bring up a node that has gone down since."""
        try:
            self._scontrol("update", f"NodeName={node.name}", "State=UNDRAIN")
        except DeliveryError:
            # For a node that has not registered, Slurm undrains it and then reports an error.
            if (after := self.node(node.name)) is None or after.reason is not None:
                raise

    def _scontrol(self, *arguments: str, unless: str | None = None) -> str:
        """It has failed if its status says so, `unless` it prints this."""
        command = [*self._prefix, "scontrol", *arguments]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise DeliveryError(f"scontrol did not finish in {_TIMEOUT_S} s") from None
        except OSError as error:
            raise DeliveryError(f"cannot run {command[0]}: {error.strerror}") from None
        said = (done.stdout + done.stderr).strip()
        if done.returncode and not (unless and unless in said):
            raise DeliveryError(f"scontrol failed: {said[-300:] or f'exit status {done.returncode}'}")
        return done.stdout


class Kubernetes:
    """A change names the version that it was decided on, so it fails if someone else came first."""

    def __init__(self, settings: DrainSettings) -> None:
        self._settings, self._opener = settings, settings.opener("alerts.drain")
        settings.credentials()  # A missing secret should stop the start, not the first drain.

    def node(self, name: str) -> Node | None:
        if (found := self._call(name)) is None:
            return None
        about, reason = found["metadata"], None
        if found.get("spec", {}).get("unschedulable"):
            # The annotation outlives `kubectl uncordon`, so it does not count if someone else has cordoned it since.
            others = (one for one in about.get("managedFields", ()) if one.get("manager") != _MANAGER)
            is_theirs = any("f:unschedulable" in one.get("fieldsV1", {}).get("f:spec", {}) for one in others)
            reason = "" if is_theirs else about.get("annotations", {}).get(_ANNOTATION, "")
        return Node(name, reason, about["resourceVersion"])

    def drain(self, node: Node, reason: str) -> None:
        self._cordon(node, reason)

    def resume(self, node: Node) -> None:
        self._cordon(node, None)

    def _cordon(self, node: Node, reason: str | None) -> None:
        about = {"resourceVersion": node.version, "annotations": {_ANNOTATION: reason}}
        self._call(node.name, {"metadata": about, "spec": {"unschedulable": True if reason else None}})

    def _call(self, name: str, patch: dict[str, Any] | None = None) -> Any:
        url, headers = f"{str(self._settings.url).rstrip('/')}/api/v1/nodes/{name}", self._settings.credentials()
        request = urllib.request.Request(url, headers=headers)
        if patch:
            headers["Content-Type"] = "application/merge-patch+json"
            body = json.dumps(patch).encode()
            request = urllib.request.Request(f"{url}?fieldManager={_MANAGER}", body, headers, method="PATCH")
        try:
            with self._opener.open(request, timeout=_TIMEOUT_S) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code == 404 and not patch:
                return None
            raise DeliveryError(f"Kubernetes answered {error.code} {error.reason}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise DeliveryError(f"no answer from Kubernetes: {getattr(error, 'reason', error)}") from None


SCHEDULERS: dict[str, Callable[[DrainSettings], Scheduler]] = {"slurm": Slurm, "kubernetes": Kubernetes}
