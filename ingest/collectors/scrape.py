"""Fetches Prometheus pages on a schedule, away from the thread that reads them."""

import http.client
import logging
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

from fabricscope.ingest.readers.settings import ReaderSettings, ScrapeTarget
from fabricscope.model.units import SECOND, format_bytes

_AT_ONCE = 32
_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


class Page(NamedTuple):
    source: str
    device: str
    ts_ns: int
    text: str


class Scraper:
    """A target that does not answer holds up no other, and its silence becomes a telemetry gap."""

    def __init__(self, settings: ReaderSettings) -> None:
        self._settings = settings
        self.active = True
        self._pages: queue.Queue[Page] = queue.Queue(maxsize=2 * len(settings.scrape))
        self._failing: set[ScrapeTarget] = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="scraper", daemon=True)

    def start(self) -> None:
        if self._settings.scrape:
            self._thread.start()

    def pages(self) -> Iterator[Page]:
        """Those fetched since the last call."""
        for _ in range(self._pages.qsize()):
            yield self._pages.get_nowait()

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        running: dict[ScrapeTarget, Future[None]] = {}
        with ThreadPoolExecutor(_AT_ONCE, "scrape") as pool:
            while not self._stop.is_set():
                for target in self._settings.scrape if self.active else ():
                    if target not in running or running[target].done():
                        running[target] = pool.submit(self._scrape, target)
                self._stop.wait(self._settings.scrape_interval / SECOND)
            pool.shutdown(cancel_futures=True)

    def _scrape(self, target: ScrapeTarget) -> None:
        # The query may hold a token, so it is never shown or stored.
        source, ts_ns = target.url.partition("?")[0], time.time_ns()
        try:
            text = self._fetch(target.url)
            self._pages.put_nowait(Page(source, target.device or urlsplit(target.url).hostname or source, ts_ns, text))
            self._failing.discard(target)
        except (OSError, ValueError, http.client.HTTPException, queue.Full) as error:
            if target not in self._failing and not self._stop.is_set():
                log.warning("cannot scrape %s: %s; still trying", source, str(error) or "pages are waiting for Kafka")
            self._failing.add(target)

    def _fetch(self, url: str) -> str:
        """Only the configured address is ever contacted: no proxy is used and no redirect followed."""
        parts, limit = urlsplit(url), self._settings.limits.message_bytes
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        deadline, body = time.monotonic() + 2 * _TIMEOUT_S, bytearray()
        with closing(connect(parts.netloc, timeout=_TIMEOUT_S)) as connection:
            path = (parts.path or "/metrics") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", path, headers={"Accept": "text/plain"})
            with connection.getresponse() as response:
                if response.status != http.HTTPStatus.OK:
                    raise ValueError(f"it answered {response.status}")
                while chunk := response.read1(1 << 20):
                    body += chunk
                    if len(body) > limit:
                        raise ValueError(f"the page is over readers.limits.message_bytes, {format_bytes(limit)}")
                    if time.monotonic() > deadline or self._stop.is_set():
                        raise TimeoutError("the page came too slowly")
                if response.length:
                    raise ValueError("the page broke off")
        return body.decode(errors="replace")
