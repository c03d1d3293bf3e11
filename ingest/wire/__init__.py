"""The native wire format: which topic and partition a row goes to, and the bytes of a message."""

from ingest.wire.decoder import decode
from ingest.wire.publisher import Publisher
from ingest.wire.topics import Topics

__all__ = ["Publisher", "Topics", "decode"]
