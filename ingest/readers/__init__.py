"""Captures and other tools' files as batches of our own tables."""

from fabricscope.ingest.readers.inputs import Inputs, open_inputs, read_table
from fabricscope.ingest.readers.settings import ReaderSettings

__all__ = ["Inputs", "ReaderSettings", "open_inputs", "read_table"]
