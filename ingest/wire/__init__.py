"""The native wire format: which topic and partition a row goes to, and the bytes of a message."""

from fabricscope.ingest.wire.decoder import decode
from fabricscope.ingest.wire.publisher import Publisher
from fabricscope.ingest.wire.topics import Topics

__all__ = ["Publisher", "Topics", "decode"]
