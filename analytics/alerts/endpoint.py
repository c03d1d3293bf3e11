"""Posts JSON to a receiver. No error from here holds the URL, a credential or the reply, which may echo them."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException, responses
from typing import Any
from urllib.parse import urlsplit

from fabricscope.analytics.alerts.notice import DeliveryError
from fabricscope.analytics.alerts.settings import ReceiverSettings
from fabricscope.model.errors import InputError
from fabricscope.model.http_access import checked_url

_TIMEOUT_S = 10
_BAD_CONTENT = (400, 413, 422)


class Endpoint:
    def __init__(self, name: str, settings: ReceiverSettings, path: str = "") -> None:
        self._key, self._settings, self._path = f"alerts.receivers.{name}", settings, path
        self._opener = settings.opener(self._key)
        self._request(None)  # A missing secret should stop the start, not the first page.

    def post(self, body: Any) -> None:
        try:
            self._opener.open(self._request(body), timeout=_TIMEOUT_S).close()
        except urllib.error.HTTPError as error:
            error.close()
            wait = error.headers.get("Retry-After", "")
            raise DeliveryError(
                f"it answered {error.code} {responses.get(error.code, '')}".rstrip(),
                content_refused=error.code in _BAD_CONTENT,
                retry_after_s=int(wait) if wait.isdecimal() else 0,
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            said = "timed out" if isinstance(cause, TimeoutError) else getattr(cause, "strerror", None)
            raise DeliveryError(said or type(cause).__name__) from None

    def _request(self, body: Any) -> urllib.request.Request:
        settings = self._settings
        try:
            parts = urlsplit(settings.url if isinstance(settings.url, str) else checked_url(settings.url.reveal()))
            headers = settings.credentials() | {"Content-Type": "application/json"}
        except (InputError, ValueError) as error:
            raise InputError(f"{self._key}: {error}") from None
        if self._path:
            parts = parts._replace(path=parts.path.rstrip("/").removesuffix(self._path) + self._path)
        return urllib.request.Request(parts.geturl(), json.dumps(body).encode(), headers)
