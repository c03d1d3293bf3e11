"""A drainer that is stepped by hand, on a real store."""

import time

from fabricscope.analytics.alerts.draining.drainer import Drainer
from fabricscope.analytics.alerts.draining.settings import DrainSettings
from fabricscope.analytics.alerts.log import IncidentLog
from fabricscope.analytics.alerts.silences import Silences
from fabricscope.ingest.store.incident_log import record_incidents
from fabricscope.ingest.store.incident_notes import Notes
from fabricscope.model.incident import Remedy, Root
from tests.alerts.harness import incident


def fault(node, id=None, direct=True, **changes):
    """An incident of this moment that calls for the node to be drained."""
    remedy = Remedy(action="drain_node", nodes=[node], direct=direct)
    times = dict.fromkeys(("start_ns", "detected_ns", "last_seen_ns"), time.time_ns())
    return incident(id or node, **{"root": Root(device=node), "remedy": remedy, **times, **changes})


def notes(store, id):
    return [note.text for note in Notes(store).all().get(id, ()) if note.author == "fabricscope"]


class Rig:
    def __init__(self, store, connect, **settings):
        """`connect` gives the scheduler for the settings."""
        self.store, self._connect = store, connect
        self._settings = {"scheduler": "slurm", "kinds": ["pause_storm"], "act": True, **settings}
        self.restart()

    def restart(self, **changes):
        settings, self.log = DrainSettings(**self._settings | changes), IncidentLog(self.store)
        self._drainer = Drainer(self._connect(settings), settings, self.store, self.log, Silences(self.store))

    def step(self, *incidents):
        if incidents:
            record_incidents(self.store, list(incidents), 0)
        self._drainer.step(alive=True)

    def notes(self, id):
        return notes(self.store, id)
