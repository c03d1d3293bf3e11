"""Alerts, sent from the store's incident log to Kafka, Alertmanager and webhooks."""

from analytics.alerts.dispatcher import Delivery, Dispatcher
from analytics.alerts.settings import AlertSettings

__all__ = ["AlertSettings", "Delivery", "Dispatcher"]
