"""Access over HTTP: which addresses will do, credentials from secrets, and a private CA."""

import base64
import ipaddress
import ssl
import urllib.request
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import model_validator

from fabricscope.model.errors import InputError
from fabricscope.model.settings import Secret, Settings


def checked_url(url: str) -> str:
    """The errors never quote the URL, since a webhook's is its password."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not all(" " < char <= "~" for char in url):
        raise ValueError("expected a URL that starts with http:// or https://, in ASCII and without spaces")
    if "@" in parts.netloc:
        raise ValueError("keep credentials out of the URL: give username and password, or bearer_token")
    return url


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def header_value(key: str, given: str | Secret) -> str:
    value = given if isinstance(given, str) else given.reveal()
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{key} must be one line of ASCII")
    return value


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirect would turn a POST into a GET that succeeds, and hand the credentials to another host."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class HttpAccess(Settings):
    bearer_token: Secret | None = None
    username: str | None = None
    password: Secret | None = None
    ca_file: Path | None = None
    """Certificates to trust, in PEM. By default the system's."""

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if (self.username is None) != (self.password is None) or (self.password and self.bearer_token):
            raise ValueError("give either bearer_token, or both username and password")
        return self

    def opener(self, key: str) -> urllib.request.OpenerDirector:
        """`key` is where these settings stand in the config."""
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InputError(f"{key}.ca_file: cannot read {self.ca_file}: {error.strerror}") from None
        return urllib.request.build_opener(_NoRedirect, urllib.request.HTTPSHandler(context=context))

    def credentials(self) -> dict[str, str]:
        """The headers of one request. Secrets are read afresh."""
        headers = {"User-Agent": "fabricscope"}
        if self.bearer_token:
            headers["Authorization"] = f"Bearer {header_value('bearer_token', self.bearer_token)}"
        elif self.password:
            pair = f"{self.username}:{self.password.reveal()}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        return headers
