"""Posts JSON to a receiver. No error from here holds the URL, a credential or the reply, which may echo them."""

import base64
import json
import ssl
import urllib.error
import urllib.request
from http.client import HTTPException, responses
from typing import Any
from urllib.parse import urlsplit

from fabricscope.analytics.alerts.notice import DeliveryError
from fabricscope.analytics.alerts.settings import ReceiverSettings, checked_url
from fabricscope.model.errors import InputError

_TIMEOUT_S = 10
_BAD_CONTENT = (400, 413, 422)


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET that succeeds, and hand the credentials to another host."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Endpoint:
    def __init__(self, name: str, settings: ReceiverSettings, path: str = "") -> None:
        self._key, self._settings, self._path = f"alerts.receivers.{name}", settings, path
        try:
            context = ssl.create_default_context(cafile=settings.ca_file)
        except OSError as error:
            raise InputError(f"{self._key}.ca_file: cannot read {settings.ca_file}: {error.strerror}") from None
        self._opener = urllib.request.build_opener(_NoRedirect, urllib.request.HTTPSHandler(context=context))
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
        settings, headers = self._settings, {"Content-Type": "application/json", "User-Agent": "fabricscope"}
        try:
            parts = urlsplit(settings.url if isinstance(settings.url, str) else checked_url(settings.url.reveal()))
            if settings.bearer_token:
                token = settings.bearer_token.reveal()
                if not (token.isascii() and token.isprintable()):
                    raise InputError("bearer_token must be one line of ASCII")
                headers["Authorization"] = f"Bearer {token}"
            elif settings.password:
                pair = f"{settings.username}:{settings.password.reveal()}"
                headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        except (InputError, ValueError) as error:
            raise InputError(f"{self._key}: {error}") from None
        if self._path:
            parts = parts._replace(path=parts.path.rstrip("/").removesuffix(self._path) + self._path)
        return urllib.request.Request(parts.geturl(), json.dumps(body).encode(), headers)
