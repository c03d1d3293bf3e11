"""Gives each receiver a thread, so that a dead one holds up neither the pipeline nor the others."""

import logging
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from fabricscope.analytics.alerts.alertmanager import Alertmanager
from fabricscope.analytics.alerts.draining.drainer import Drainer
from fabricscope.analytics.alerts.draining.schedulers import SCHEDULERS
from fabricscope.analytics.alerts.log import IncidentLog
from fabricscope.analytics.alerts.notice import DeliveryError, Receiver
from fabricscope.analytics.alerts.outbox import Outbox
from fabricscope.analytics.alerts.settings import TOPIC, AlertSettings
from fabricscope.analytics.alerts.silences import Silences
from fabricscope.analytics.alerts.topic import TopicOutbox
from fabricscope.analytics.alerts.webhook import Slack, Webhook
from fabricscope.ingest.kafka.base import Transport
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import Entry
from fabricscope.ingest.wire import Topics
from fabricscope.model.errors import FabricscopeError
from fabricscope.model.units import SECOND

logger = logging.getLogger(__name__)

FIRST_RETRY_S, LONGEST_RETRY_S = 0.5, 30.0
STALLED_S = 120.0
_LONGEST_RETRY_AFTER_S = 300.0

_Outbox = Outbox | TopicOutbox | Drainer


class Delivery(NamedTuple):
    receiver: str
    backlog: int
    delivered: int
    failures: int
    healthy: bool


class _Courier(threading.Thread):
    def __init__(self, name: str, outbox: _Outbox, dispatcher: "Dispatcher", idle_s: float) -> None:
        super().__init__(name=f"alerts-{name}", daemon=True)
        self.woken, self.closing = threading.Event(), threading.Event()
        self._receiver, self._outbox, self._dispatcher, self._idle_s = name, outbox, dispatcher, idle_s
        self._failures, self._problem = 0, ""

    def delivery(self) -> Delivery:
        outbox = self._outbox
        return Delivery(self._receiver, outbox.backlog, outbox.delivered, self._failures, not self._problem)

    def run(self) -> None:
        retry_s, last = FIRST_RETRY_S, False
        while not last:
            last = self.closing.is_set()
            self.woken.clear()
            error = self._attempt()
            if error is None or (isinstance(error, DeliveryError) and error.content_refused):
                retry_s = FIRST_RETRY_S
                if not self.closing.is_set():
                    self.woken.wait(self._idle_s)
            else:
                asked_s = min(error.retry_after_s, _LONGEST_RETRY_AFTER_S) if isinstance(error, DeliveryError) else 0
                self.closing.wait(max(asked_s, retry_s * random.uniform(0.5, 1)))
                retry_s = min(2 * retry_s, LONGEST_RETRY_S)
        self._outbox.close()

    def _attempt(self) -> Exception | None:
        try:
            self._outbox.step(self._dispatcher.pipeline_alive)
        except Exception as error:  # Whatever goes wrong, a thread that ended would drop every later alert.
            self._failures += 1
            problem, expected = str(error) or repr(error), isinstance(error, FabricscopeError | OSError)
            if problem != self._problem:
                message = "alerts to %s are waiting, and will be retried: %s"
                logger.warning(message, self._receiver, problem, exc_info=not expected)
            self._problem = problem
            return error
        if self._problem and not self._outbox.backlog:
            logger.warning("alerts reach %s again", self._receiver)
            self._problem = ""
        return None


class Dispatcher:
    """Only one process at a time should dispatch from a store."""

    def __init__(
        self,
        store: Store,
        settings: AlertSettings | None = None,
        transport: Transport | None = None,
        kafka_settings: KafkaSettings | None = None,
    ) -> None:
        self._store, self._transport, self._topics = store, transport, Topics(kafka_settings)
        self._settings = settings = settings or AlertSettings()
        self._receivers = {name: _receiver(name, settings) for name in settings.receivers}
        self._scheduler = SCHEDULERS[settings.drain.scheduler](settings.drain) if settings.drain else None
        self._log, self.silences = IncidentLog(store), Silences(store)
        self._couriers: list[_Courier] = []
        self._catching_up, self._pulse = False, time.monotonic()

    def start(self) -> None:
        """Call it before writing incidents: what is already resolved is history to a receiver that is new."""
        settings = self._settings
        self.set_catching_up(self._catching_up)
        self.silences.plan(settings.silences)
        shared = (settings, self._store, self._log, self.silences)
        outboxes: dict[str, _Outbox] = {
            name: Outbox(name, receiver, *shared) for name, receiver in self._receivers.items()
        }
        if settings.kafka and self._transport:
            outboxes[TOPIC] = TopicOutbox(self._transport, self._topics, *shared)
        if settings.drain and self._scheduler:
            outboxes[f"drain:{settings.drain.scheduler}"] = Drainer(self._scheduler, settings.drain, *shared[1:])
        idle_s = min(1.0, settings.repeat_interval / SECOND / 2)
        self._couriers = [_Courier(name, outbox, self, idle_s) for name, outbox in outboxes.items()]
        for courier in self._couriers:
            courier.start()

    def wake(self, entries: Sequence[Entry] = ()) -> None:
        """The incident log has grown, by these if given. Without this call, that is noticed within a second."""
        self._log.note(entries)
        self._pulse = time.monotonic()
        for courier in self._couriers:
            courier.woken.set()

    def set_catching_up(self, catching_up: bool) -> None:
        """Whether the incidents written from now on come from a backlog. Cheap unless the answer has changed.

        Call it on every turn of the service's loop: the heartbeat stops when the calls do.
        """
        changed = catching_up != self._log.catching_up
        self._catching_up, self._pulse = catching_up, time.monotonic()
        if changed:
            with suppress(OSError):  # On a full disk it still holds until the next restart.
                self._log.set_catching_up(catching_up)
            self.wake()

    @property
    def pipeline_alive(self) -> bool:
        return time.monotonic() - self._pulse < STALLED_S

    def deliveries(self) -> list[Delivery]:
        return [courier.delivery() for courier in self._couriers]

    def close(self, wait_s: float = 5) -> None:
        """Makes a last attempt at what is owed. The rest goes out after the next start."""
        deadline = time.monotonic() + wait_s
        for courier in self._couriers:
            courier.closing.set()
            courier.woken.set()
        for courier in self._couriers:
            courier.join(max(0, deadline - time.monotonic()))


def _receiver(name: str, settings: AlertSettings) -> Receiver:
    kind = settings.receivers[name].type
    return (
        Alertmanager(name, settings)
        if kind == "alertmanager"
        else (Slack if kind == "slack" else Webhook)(name, settings)
    )
