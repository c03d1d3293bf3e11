"""The streaming service: workers that store their shards of the telemetry, and one correlator that diagnoses it all."""

from fabricscope.service.service import Service

__all__ = ["Service"]
