"""What commands that run until they are stopped have in common."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fabricscope.cli.output import note
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.service.metrics import MetricsServer

LOOPBACK, METRICS_PORT = "127.0.0.1", 9464
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C asks for an orderly stop, and a second one interrupts."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    before = [signal.signal(number, handle) for number in _SIGNALS]
    try:
        yield stop
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)


def serve_metrics(address: str | None, stack: ExitStack) -> MetricsServer | None:
    """An address that was asked for must be free. If the default is taken, another port will do."""
    if address == "off":
        return None
    host, _, port = (address or f"{LOOPBACK}:{METRICS_PORT}").rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--metrics {address}: write HOST:PORT, such as {LOOPBACK}:{METRICS_PORT}, or off")
    try:
        server = MetricsServer(host.strip("[]") or LOOPBACK, int(port))
    except UnavailableError:
        if address is not None:
            raise
        server = MetricsServer(LOOPBACK, 0)
    stack.callback(server.close)
    note(f"Metrics: http://{host or LOOPBACK}:{server.port}/metrics")
    return server
