"""Runs the rules."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fabricscope.analytics.audit.finding import Finding, Outcome, Report, RuleResult, Verdict
from fabricscope.analytics.audit.rules import (
    cabling,
    cycles,
    drift,
    headroom,
    hosts,
    oversubscription,
    planes,
    pools,
    thresholds,
    uplinks,
)
from fabricscope.analytics.audit.subject import NO_LINKS, NO_SETTINGS, Subject
from fabricscope.analytics.capacity.workload.link_states import latest_link_states
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.tables import SWITCH_SETTINGS
from fabricscope.model.text import plural

Rule = Callable[[Subject], Verdict]

_WIRING: dict[str, Rule] = {
    "oversubscription": oversubscription.check,
    "uplinks": uplinks.check,
    "planes": planes.check,
    "host_links": hosts.links,
    "single_homed": hosts.single_homed,
    "rails": hosts.rails,
    "cabling": cabling.check,
    "buffer_cycle": cycles.check,
}
_CONFIGURATION: dict[str, Rule] = {
    "settings_drift": drift.check,
    "headroom": headroom.check,
    "pfc_before_ecn": thresholds.check,
    "shared_buffer": pools.check,
}
RULES = _WIRING | _CONFIGURATION


def audit(subject: Subject, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Report:
    """Warnings come first."""
    for name in (*only, *skip):
        if name not in RULES:
            raise InputError(f"there is no audit rule {name!r}; the rules are {', '.join(RULES)}")
    findings, results = [], []
    for name in (name for name in RULES if name in (only or RULES) and name not in skip):
        verdict = _verdict(name, subject)
        findings += [Finding(rule=name, **fault._asdict()) for fault in verdict.faults]
        detail = verdict.lacking or verdict.exempt
        results.append(RuleResult(rule=name, outcome=_outcome(verdict), findings=len(verdict.faults), detail=detail))
    findings.sort(key=lambda finding: finding.severity != "warning")
    return Report(findings=findings, rules=results, notes=list(subject.topology.notes))


def audit_store(store: Store) -> Report:
    """Of the stored design and settings, with the speeds and states that ports last reported."""
    subject = Subject(store.topology(), store.read(SWITCH_SETTINGS.name))
    gbps, down, _ = latest_link_states(store, subject.topology)
    return audit(replace(subject, reported_gbps=gbps, down=down))


def _verdict(name: str, subject: Subject) -> Verdict:
    if name in _WIRING and not subject.topology.n_ports:
        return Verdict(lacking=NO_LINKS)
    if name in _WIRING:
        return _WIRING[name](subject)
    if subject.queues.is_empty():
        return Verdict(lacking=NO_SETTINGS)
    verdict = _CONFIGURATION[name](subject)
    if subject.unconfigured:
        gap = f"{plural(len(subject.unconfigured), 'switch', 'have')} no settings, {subject.unconfigured[0]} among them"
        return Verdict(verdict.faults, "; ".join(filter(None, [verdict.lacking, gap])))
    return verdict


def _outcome(verdict: Verdict) -> Outcome:
    if verdict.faults:
        return "findings"
    if verdict.lacking:
        return "not_enough_data"
    return "not_applicable" if verdict.exempt else "passed"
