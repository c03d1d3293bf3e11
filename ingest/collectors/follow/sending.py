"""Publishes what is followed. Positions move only once Kafka has confirmed the rows before them."""

import logging
import threading
from collections.abc import Callable

from fabricscope.ingest.collectors.follow.follower import Follower
from fabricscope.ingest.wire import Publisher
from fabricscope.model.errors import UnavailableError
from fabricscope.model.schema import Batch

_EVERY_S, _RETRY_S = 0.2, 2.0

log = logging.getLogger(__name__)


def send(follower: Follower, publisher: Publisher, prepare: Callable[[Batch], Batch], stop: threading.Event) -> None:
    """Until all pipes have ended, or once more after `stop`. It rides out a broker that is down."""
    is_last = False
    while not is_last and not follower.ended:
        is_last = stop.is_set()
        if rows := follower.poll(look=is_last):
            _deliver(publisher, prepare(rows), stop)
        follower.confirm()
        stop.wait(0 if follower.is_behind else _EVERY_S)


def _deliver(publisher: Publisher, rows: Batch, stop: threading.Event) -> None:
    counted, waiting = dict(publisher.rows), False
    while True:
        try:
            publisher.publish(rows)
            publisher.flush()
            return
        except UnavailableError as error:
            if not waiting:
                log.warning("%s; still trying", error)
            publisher.rows, waiting = dict(counted), True
            if stop.wait(_RETRY_S):
                raise
