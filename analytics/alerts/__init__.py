"""Alerts, sent from the store's incident log to Kafka, Alertmanager and webhooks."""

from fabricscope.analytics.alerts.dispatcher import Delivery, Dispatcher
from fabricscope.analytics.alerts.settings import AlertSettings

__all__ = ["AlertSettings", "Delivery", "Dispatcher"]
