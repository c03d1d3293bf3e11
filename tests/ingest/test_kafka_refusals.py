"""Which of many failed attempts to connect an error reports. Real refusals are in test_kafka_security.py."""

import logging

import pytest
from kafka.errors import KafkaTimeoutError

from fabricscope.ingest.kafka.client import Cluster
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.model.errors import UnavailableError

REFUSED = "KafkaConnectionError: 111 ECONNREFUSED"
HUNG_UP = "KafkaConnectionError: socket disconnected"
BAD_CERTIFICATE = "KafkaConnectionError: [SSL: SSLV3_ALERT_BAD_CERTIFICATE] sslv3 alert bad certificate"
# The deadline can fall in any step of an attempt, and each step has words of its own.
CUT_SHORT = [
    "KafkaConnectionError: Connection timed out",
    "KafkaConnectionError: Handshake failed: KafkaTimeoutError: I/O wait timed out",
    "KafkaTimeoutError: Timeout during ApiVersions check",
    "KafkaTimeoutError: SASL Authentication timed out",
    "KafkaTimeoutError",
    "KafkaConnectionError: Connection closed during connect",
]


def fail(*causes):
    for cause in causes:
        logging.getLogger("kafka.net.manager").warning(
            "Bootstrap connection to %s failed: %s (backoff %.2f secs)", "bootstrap-0", cause, 0.1
        )


def reported(*causes):
    with pytest.raises(UnavailableError) as error, Cluster("broker:9092", KafkaSettings()).connecting(1):  # noqa: PT012
        fail(*causes)
        raise KafkaTimeoutError
    return str(error.value)


@pytest.mark.parametrize("last", CUT_SHORT)
@pytest.mark.parametrize(
    ("cause", "words"),
    [(BAD_CERTIFICATE, "bad certificate). In the config"), (HUNG_UP, "kafka.sasl"), (REFUSED, "ECONNREFUSED). Check")],
)
def test_the_attempt_that_the_deadline_ends_hides_no_cause(cause, words, last):
    assert words in reported(cause, cause, last)


def test_a_broker_that_said_why_counts_for_more_than_one_that_was_starting_or_hung_up():
    assert "bad certificate" in reported(CUT_SHORT[0], REFUSED, HUNG_UP, BAD_CERTIFICATE, HUNG_UP, REFUSED)


def test_the_causes_of_an_earlier_connection_are_forgotten():
    with Cluster("other:9092", KafkaSettings()).connecting(1):
        fail(BAD_CERTIFICATE)
    fail(HUNG_UP)
    assert "no Kafka broker answered at broker:9092 within 1 s (Connection timed out)" in reported(CUT_SHORT[0])
