"""One Kafka cluster: its address, TLS and SASL, questions to it, and errors that a person can act on."""

import re
import ssl
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.settings import KafkaSettings, TlsSettings
from fabricscope.model.errors import InputError, UnavailableError

_SERVER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")
_TURNED_AWAY = re.compile("SSL|SASL|Disconnected|Invalid response size")
_ASIDE = re.compile(r" \(after |: broker certificate could not")  # the library's state, and its own settings
# A partition that was just created, moved or given a new leader. The admin client does not try again by itself.
_NO_LEADER_YET = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError._NOENT,
)
_REFUSALS = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.SASL_AUTHENTICATION_FAILED,
)


class Cluster:
    def __init__(self, address: str, settings: KafkaSettings, wait_s: float) -> None:
        """Returns once a broker has answered, for which it has `wait_s`."""
        self.address, self.settings, self._opened = address, settings, ExitStack()
        self.options = _options(address, settings)
        """For every client."""
        self._failures = deque[KafkaError](maxlen=100)
        try:
            self.admin = self._opened.enter_context(AdminClient(self.options | {"error_cb": self._failures.append}))
        except KafkaException as error:
            raise InputError(
                f"cannot use the files in kafka.tls ({error.args[0].str()}); "
                "check ca_file, cert_file, key_file and key_password"
            ) from None
        deadline = time.monotonic() + wait_s
        while not self.answers(min(wait_s, 1)):
            if time.monotonic() >= deadline:
                self.close()
                raise self._unreachable(wait_s)

    def answers(self, wait_s: float) -> bool:
        failure = self.admin.describe_cluster(request_timeout=wait_s).exception()
        self.admin.poll(0)
        return failure is None

    def offsets(self, partitions: Collection[Partition], which: OffsetSpec, wait_s: float) -> dict[Partition, int]:
        """A partition ends where its oldest open transaction begins."""
        if not partitions:
            return {}
        asked = {TopicPartition(*partition): which for partition in partitions}
        deadline = time.monotonic() + wait_s
        with self.errors(f"find the ends of {', '.join(sorted({partition.topic for partition in partitions}))}"):
            while True:
                found = self.admin.list_offsets(
                    asked, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=wait_s
                )
                failures = {at: error.args[0].code() for at, answer in found.items() if (error := answer.exception())}
                moved = {at.topic for at, code in failures.items() if code in _NO_LEADER_YET}
                if time.monotonic() > deadline or not moved:
                    return {Partition(at.topic, at.partition): answer.result().offset for at, answer in found.items()}
                time.sleep(0.05)
                # Until it is made to look, the client keeps the old leader for half a minute.
                for topic in moved:
                    self.admin.list_topics(topic, wait_s)

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        """Turns the library's errors into ours: `InputError` where only a change of settings can help."""
        try:
            yield
        except KafkaException as error:
            if (cause := error.args[0]).code() in _REFUSALS:
                raise InputError(
                    f"Kafka at {self.address} refused to let this client {doing}: {cause.str()}; "
                    "check kafka.sasl in the config file, and the user's ACLs"
                ) from None
            raise UnavailableError(f"could not {doing} at {self.address}: {cause.str()}") from None

    def close(self) -> None:
        self._opened.close()

    def _unreachable(self, waited_s: float) -> UnavailableError:
        said = (one.str().partition(": ")[2] for one in self._failures if one.code() != KafkaError._ALL_BROKERS_DOWN)
        # The library gives no reason when a broker hangs up.
        causes = [_ASIDE.split(text)[0] for text in said] or ["Disconnected" if self._failures else "timed out"]
        if cause := next(filter(_TURNED_AWAY.search, causes), None):
            login = "the user and password in kafka.sasl" if self.settings.sasl else "whether it needs kafka.sasl"
            also = "that the broker's certificate is for this host name" if "verify failed" in cause else login
            return UnavailableError(
                f"Kafka at {self.address} did not accept this client ({cause}). "
                f"In the config file, check kafka.tls, and {also}"
            )
        return UnavailableError(
            f"no Kafka broker answered at {self.address} within {waited_s:g} s ({causes[0]}). "
            "Check the address; `fabricscope broker` starts a local one"
        )


def _options(address: str, settings: KafkaSettings) -> dict[str, Any]:
    servers = [server.strip() for server in address.split(",")]
    if not all((parts := _SERVER.fullmatch(server)) and 0 < int(parts[2]) < 65536 for server in servers):
        # What precedes an @ may be a password.
        shown = address.rpartition("@")[2]
        raise InputError(f"{shown!r} is not a Kafka address: write HOST:PORT[,HOST:PORT...], or file:DIR")
    tls, sasl = settings.tls, settings.sasl
    options = {
        "bootstrap.servers": ",".join(servers),
        "client.id": "fabricscope",
        "security.protocol": ("SASL_" if sasl else "") + ("SSL" if tls else "PLAINTEXT"),
        "allow.auto.create.topics": False,
        "reconnect.backoff.max.ms": 1000,
        "topic.metadata.refresh.interval.ms": 10_000,
        "enable.metrics.push": False,
        "log_level": 0,  # it would write a line to stderr for each retry
        **(_tls_options(tls) if tls else {}),
    }
    if sasl:
        options |= {"sasl.mechanism": sasl.mechanism, "sasl.username": sasl.username}
        options["sasl.password"] = sasl.password.reveal()
    return options


def _tls_options(tls: TlsSettings) -> dict[str, str]:
    if tls.key_file and not tls.cert_file:
        raise InputError("kafka.tls.key_file needs kafka.tls.cert_file beside it")
    system = ssl.get_default_verify_paths()
    options = {
        "ssl.ca.location": tls.ca_file or system.cafile or system.capath,
        "ssl.certificate.location": tls.cert_file,
        "ssl.key.location": tls.key_file or tls.cert_file,
        "ssl.key.password": tls.key_password and tls.key_password.reveal(),
    }
    return {name: str(value) for name, value in options.items() if value}
