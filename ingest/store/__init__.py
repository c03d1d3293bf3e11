"""The store: a folder of Delta tables, and a few small state documents."""

from fabricscope.ingest.store.store import FORMAT_VERSION, Store

__all__ = ["FORMAT_VERSION", "Store"]
