"""What every kafka-python client shares: addresses, TLS and SASL, and errors that a person can act on."""

import logging
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka import errors

from fabricmodel.errors import InputError, UnavailableError
from ingest.transport.settings import KafkaSettings, TlsSettings

_SERVER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")


class _Complaints(logging.Handler):
    """kafka-python logs each failed attempt, and then raises a bare timeout. This keeps the cause for the error."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.latest: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        failed = re.match(r"Bootstrap (?:connection|attempt) to \S+ failed: (.+) \(backoff", record.getMessage())
        # The last attempt is cut short by the deadline, which says less than those before it.
        if failed and not (self.latest and "timed out" in failed[1].lower()):
            self.latest = failed[1].replace("KafkaConnectionError: ", "")


_complaints = _Complaints()
# The library's own log is a line for each retry, and at debug level holds the SASL exchange.
logging.getLogger("kafka").propagate = False
logging.getLogger("kafka").setLevel(logging.WARNING)
logging.getLogger("kafka").addHandler(_complaints)


class Cluster:
    """How to reach one Kafka cluster."""

    def __init__(self, address: str, settings: KafkaSettings) -> None:
        self.address, self.settings = address, settings
        self._servers = [server.strip() for server in address.split(",")]
        for server in self._servers:
            if not (parts := _SERVER.fullmatch(server)) or not 0 < int(parts[2]) < 65536:
                # What precedes an @ may be a password.
                shown = address.rpartition("@")[2]
                raise InputError(f"{shown!r} is not a Kafka address: write HOST:PORT[,HOST:PORT...], or file:DIR")

    def options(self) -> dict[str, Any]:
        tls, sasl = self.settings.tls, self.settings.sasl
        options: dict[str, Any] = {
            "bootstrap_servers": self._servers,
            "client_id": "fabricscope",
            "reconnect_backoff_max_ms": 1000,
            "security_protocol": ("SASL_" if sasl else "") + ("SSL" if tls else "PLAINTEXT"),
        }
        if tls:
            options["ssl_context"] = _tls_context(tls)
        if sasl:
            options["sasl_mechanism"] = sasl.mechanism
            options["sasl_plain_username"], options["sasl_plain_password"] = sasl.username, sasl.password.reveal()
        return options

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        """Turns the library's errors into ours: `InputError` where only a change of settings can help."""
        try:
            yield
        except (errors.AuthorizationError, errors.SaslAuthenticationFailedError) as error:
            raise InputError(
                f"Kafka at {self.address} refused to let this client {doing}: {error}; "
                "check kafka.sasl in the config file, and the user's ACLs"
            ) from None
        except (errors.KafkaError, OSError) as error:
            raise UnavailableError(f"could not {doing} at {self.address}: {error}") from None

    def unreachable(self, waited_s: float) -> UnavailableError:
        cause, _complaints.latest = _complaints.latest or "timed out", None
        # A broker hangs up on a wrong password, and the library often drops the reply that says so.
        if re.search("disconnected|reset|frame length|SSL|Sasl", cause):
            login = "the user and password in kafka.sasl" if self.settings.sasl else "whether it needs kafka.sasl"
            return UnavailableError(
                f"Kafka at {self.address} did not accept this client ({cause}). "
                f"In the config file, check kafka.tls, and {login}"
            )
        return UnavailableError(
            f"no Kafka broker answered at {self.address} within {waited_s:g} s ({cause}). "
            "Check the address; `fabricscope broker` starts a local one"
        )


def _tls_context(tls: TlsSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except OSError as error:
        raise InputError(f"kafka.tls.ca_file: cannot read certificates from {tls.ca_file}: {error.strerror}") from None
    if tls.key_file and not tls.cert_file:
        raise InputError("kafka.tls.key_file needs kafka.tls.cert_file beside it")
    if tls.cert_file:
        try:
            # An empty password fails at once, where none at all would prompt on the terminal.
            context.load_cert_chain(tls.cert_file, tls.key_file, tls.key_password.reveal() if tls.key_password else "")
        except OSError as error:
            raise InputError(
                f"kafka.tls.cert_file: cannot use {tls.cert_file} with its key: {error.strerror}; "
                "check key_file and key_password too"
            ) from None
    return context
