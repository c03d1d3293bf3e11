"""What every kafka-python client shares: addresses, TLS and SASL, and errors that a person can act on."""

import logging
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka import errors

from fabricscope.ingest.kafka.settings import KafkaSettings, TlsSettings
from fabricscope.model.errors import InputError, UnavailableError

_SERVER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")
_FAILED = re.compile(r"Bootstrap (?:connection|attempt) to \S+ failed: (.+) \(backoff")
# A broker hangs up on a wrong password, and the library often drops the reply that says so.
_SAID_WHY, _HUNG_UP = re.compile("SSL|Sasl|frame length"), re.compile("disconnected|reset|Broken pipe|EOF")
_CUT_SHORT = re.compile("time(d )?out", re.IGNORECASE)

# The library's own log is a line for each retry, and at debug level holds the SASL exchange.
_library_log = logging.getLogger("kafka")
_library_log.propagate = False
_library_log.setLevel(logging.WARNING)
_library_log.addHandler(logging.NullHandler())


class _Attempts(logging.Handler):
    """kafka-python logs each failed attempt, and then raises a bare timeout. This keeps the causes for the error."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.causes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if failed := _FAILED.match(record.getMessage()):
            self.causes.append(failed[1].replace("KafkaConnectionError: ", ""))

    def most_telling(self) -> str:
        """Not the last one, which the deadline ends at whatever step it has reached."""
        return max(
            self.causes,
            key=lambda cause: (
                bool(_SAID_WHY.search(cause)),
                bool(_HUNG_UP.search(cause)),
                not _CUT_SHORT.search(cause),
            ),
            default="timed out",
        )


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

    @contextmanager
    def connecting(self, wait_s: float) -> Iterator[None]:
        """Around the first client, which gives up after `wait_s`."""
        _library_log.addHandler(attempts := _Attempts())
        try:
            with self.errors("connect"):
                try:
                    yield
                except errors.KafkaTimeoutError:
                    raise self._unreachable(attempts.most_telling(), wait_s) from None
        finally:
            _library_log.removeHandler(attempts)

    def _unreachable(self, cause: str, waited_s: float) -> UnavailableError:
        if _SAID_WHY.search(cause) or _HUNG_UP.search(cause):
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
