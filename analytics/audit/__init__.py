"""Checks of a fabric's design and configuration, each reporting the place, the expected and the found value."""

from fabricscope.analytics.audit.finding import Finding, Report, RuleResult
from fabricscope.analytics.audit.runner import RULES, audit, audit_store
from fabricscope.analytics.audit.subject import Subject

__all__ = ["RULES", "Finding", "Report", "RuleResult", "Subject", "audit", "audit_store"]
