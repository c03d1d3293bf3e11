"""Asks a Prometheus-compatible server. No error from here holds a credential or the URL's query."""

import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import replace
from http.client import HTTPException, IncompleteRead, responses
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

from fabricscope.ingest.readers.prometheus.matrix import Matrix, shortfall, split_answer
from fabricscope.ingest.readers.settings import MB, PrometheusSettings
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.http_access import checked_url, header_value
from fabricscope.model.units import SECOND

T = TypeVar("T")

_KEY = "readers.prometheus"
_ANSWER_BYTES = 256 * MB
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 30
# Thanos and VictoriaMetrics would otherwise answer with what they could reach, or with averages.
_WHOLE_AND_RAW = {"partial_response": "false", "deny_partial_response": "1", "max_source_resolution": "0s"}
# What people copy from a browser.
_PAGE = re.compile(r"/(graph|query|vmui|api/v1(/.*)?)?/?$")
_OVER_A_LIMIT = re.compile(r"(?i)too many|too large|exceed|limit|timed out|timeout")
_ADVICE = {
    401: f"give {_KEY}.bearer_token, or username and password; Mimir also needs the header X-Scope-OrgID",
    403: f"check the credentials under {_KEY}",
    404: "no Prometheus API is there. Mimir's is under /prometheus; an exporter's page goes in readers.scrape",
}


class TooLargeError(UnavailableError):
    """The server will not give so much at once."""


class _TransientError(Exception):
    def __init__(self, cause: str, wait_s: float = 0) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


class Server:
    def __init__(self, url: str, settings: PrometheusSettings) -> None:
        try:
            parts = urlsplit(checked_url(url))
        except ValueError as error:
            raise InputError(f"the address of Prometheus: {error}, under {_KEY}") from None
        self.name = f"{parts.scheme}://{parts.netloc}{_PAGE.sub('', parts.path)}"
        self._settings, self._query = settings, parts.query
        self._opener = settings.opener(_KEY)
        self._headers()  # A missing secret should stop the start.

    def label_values(self, label: str, low_ns: int, high_ns: int) -> list[str]:
        def read(body: bytes) -> tuple[Any, list[str]]:
            document = json.loads(body)
            return document, [str(value) for value in document.get("data") or ()]

        period = {"start": low_ns // SECOND, "end": high_ns // SECOND + 1}
        return self._ask(f"label/{label}/values", period, read, post=False)

    def samples(self, selector: str, low_ns: int, high_ns: int) -> Matrix:
        """As they were scraped, after `low_ns` and up to `high_ns`. Versions differ on a range's left edge."""
        end_s = -(-high_ns // SECOND)
        query = {"query": f"{selector}[{end_s - low_ns // SECOND + 1}s]", "time": end_s}
        matrix = replace(self._ask("query", query, split_answer, post=True), origin=self.name)
        return matrix.where((matrix.ts_ns > low_ns) & (matrix.ts_ns <= high_ns))

    def _ask(self, path: str, given: Mapping[str, Any], read: Callable[[bytes], tuple[Any, T]], post: bool) -> T:
        attempt = 0
        while True:
            try:
                return self._try(self._request(path, given, post), read)
            except _TransientError as error:
                if attempt == self._settings.retries:
                    raise UnavailableError(f"{self.name}: {error}") from None
                time.sleep(min(max(error.wait_s, _FIRST_WAIT_S * 2**attempt), _LONGEST_WAIT_S))
            attempt += 1

    def _try(self, request: urllib.request.Request, read: Callable[[bytes], tuple[Any, T]]) -> T:
        try:
            with self._opener.open(request, timeout=self._settings.timeout / SECOND) as reply:
                body = reply.read(_ANSWER_BYTES)
                if len(body) == _ANSWER_BYTES:
                    raise TooLargeError(f"{self.name}: the answer is over {_ANSWER_BYTES // MB} MB")
                if reply.length:
                    raise IncompleteRead(b"")
            if not body.lstrip().startswith(b"{"):
                raise InputError(f"{self.name}: the answer is no JSON, so {_ADVICE[404]}")
            document, found = read(body)
        except urllib.error.HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except IncompleteRead:
            raise _TransientError("the answer broke off") from None
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            said = getattr(cause, "verify_message", None)
            if said:
                raise InputError(f"{self.name}: its certificate is not trusted ({said}); give {_KEY}.ca_file") from None
            said = "timed out" if isinstance(cause, TimeoutError) else getattr(cause, "strerror", None)
            raise _TransientError(said or type(cause).__name__) from None
        except (ValueError, AttributeError, TypeError) as error:
            raise _TransientError(f"the answer cannot be read: {error}") from None
        if problem := shortfall(document):
            raise _TransientError(problem)
        return found

    def _refusal(self, error: urllib.error.HTTPError) -> Exception:
        answered = f"it answered {error.code} {responses.get(error.code, '')}".rstrip()
        if error.code in _ADVICE or error.code < 400:
            advice = _ADVICE.get(error.code, "redirects are not followed, so give the address that it leads to")
            return InputError(f"{self.name}: {answered}: {advice}")
        try:
            # Only the API's own words are shown. A proxy's page may echo the request.
            said = str(json.loads(error.read(MB))["error"])
        except (OSError, HTTPException, ValueError, LookupError, TypeError):
            said = ""
        if said:
            answered += f": {said if len(said) < 400 else f'{said[:100]} ... {said[-300:]}'}"
        if error.code in (413, 504) or (error.code != 429 and _OVER_A_LIMIT.search(said)):
            return TooLargeError(f"{self.name}: {answered}")
        if error.code == 429 or error.code >= 500:
            wait = error.headers.get("Retry-After", "")
            return _TransientError(answered, int(wait) if wait.isdecimal() else 0)
        return InputError(f"{self.name}: {answered}")

    def _request(self, path: str, given: Mapping[str, Any], post: bool) -> urllib.request.Request:
        form = "&".join(filter(None, (urlencode({**given, **_WHOLE_AND_RAW}), self._query)))
        url = f"{self.name}/api/v1/{path}"
        return urllib.request.Request(
            url if post else f"{url}?{form}", form.encode() if post else None, self._headers()
        )

    def _headers(self) -> dict[str, str]:
        try:
            own = {name: header_value(name, value) for name, value in self._settings.headers.items()}
            return self._settings.credentials() | own
        except InputError as error:
            raise InputError(f"{_KEY}: {error}") from None
