"""Names the port or rank behind pause storms and tail latency in GPU cluster fabrics.

The names in `__all__` are the public Python API. The modules beneath it may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fabricscope.model.errors import FabricscopeError, InputError, UnavailableError

if TYPE_CHECKING:
    from fabricscope.analytics.incidents.desk import Incidents, incidents
    from fabricscope.analytics.review.summary import Review, review
    from fabricscope.analytics.sql import Connection, connect
    from fabricscope.analytics.why.answer import Answer
    from fabricscope.batch.analysis import Analysis, analyze
    from fabricscope.batch.why import why
    from fabricscope.model.incident import Incident

__all__ = [
    "Analysis",
    "Answer",
    "Connection",
    "FabricscopeError",
    "Incident",
    "Incidents",
    "InputError",
    "Review",
    "UnavailableError",
    "analyze",
    "connect",
    "incidents",
    "review",
    "why",
]

# Imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "Analysis": "fabricscope.batch.analysis",
    "analyze": "fabricscope.batch.analysis",
    "Answer": "fabricscope.analytics.why.answer",
    "why": "fabricscope.batch.why",
    "Connection": "fabricscope.analytics.sql",
    "connect": "fabricscope.analytics.sql",
    "Incident": "fabricscope.model.incident",
    "Review": "fabricscope.analytics.review.summary",
    "review": "fabricscope.analytics.review.summary",
    "Incidents": "fabricscope.analytics.incidents.desk",
    "incidents": "fabricscope.analytics.incidents.desk",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fabricscope' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
