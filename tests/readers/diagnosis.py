"""Takes files through the whole pipeline."""

import json

import polars as pl

from fabricscope.batch.analysis import analyze_files
from fabricscope.config import Config
from fabricscope.ingest.collectors.gnmic_events import encode_events
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.store import Store
from fabricscope.model.tables import QUEUES
from tests.readers.harness import SECOND, T0

LINKS = "a_device,a_port,b_device,b_port,speed_gbps\nhost0,p1,leaf0,p1,400\nhost1,p1,leaf0,p2,400\n"


def diagnose(path, store=None, **settings):
    return analyze_files([path], None, store, Config(readers=ReaderSettings(**settings)))


def raised(analysis):
    return [incident for incident in analysis.incidents if incident.severity != "info"]


def stored(tmp_path, path, **settings):
    diagnose(path, tmp_path / "store", **settings)
    return Store.open(tmp_path / "store")


def queue_events(series):
    """gnmic messages for queue 3, from columns by second by (device, port)."""
    rows = [
        {"ts_ns": T0 + t * SECOND, "device": device, "port": port, "queue": 3, **columns}
        for (device, port), samples in series.items()
        for t, columns in samples.items()
    ]
    messages, _ = encode_events({"queues": QUEUES.complete(pl.DataFrame(rows, infer_schema_length=None))})
    return [json.loads(message) for _, message in messages]
