"""How to reach S3, from the standard AWS variables and files.

It is worked out once here and handed to each client, so that none of them searches for itself: their searches differ,
and end in a wait for a cloud's metadata service.
"""

import configparser
import os
import re
from dataclasses import dataclass
from pathlib import Path

from fabricscope.model.errors import InputError

_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9A-Fa-f:]+\])(:\d{1,5})?", re.ASCII)


@dataclass(frozen=True, repr=False)
class Access:
    key: str
    secret: str
    token: str | None
    region: str
    endpoint: str | None
    """None for AWS itself."""

    def hide_in(self, text: str) -> str:
        text = re.sub(r"https?://\S+", "…", text)
        host = (self.endpoint or "").partition("://")[2]
        for value in filter(None, (self.token, self.secret, self.key, host, host.rpartition(":")[0], self.region)):
            text = text.replace(value, "…")
        return text


def find_access() -> Access:
    """Variables come before the profile in the credentials file, and that before the one in the config file."""
    name = _variable("AWS_PROFILE") or "default"
    profile = _section("AWS_CONFIG_FILE", "config", name if name == "default" else f"profile {name}")
    profile |= _section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)
    parts = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    key, secret, token = (_variable(part.upper()) for part in parts)
    if not (key or secret):
        key, secret, token = (profile.get(part) or None for part in parts)
    if not (key and secret):
        raise InputError(
            "no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            f"or put them in the profile {name!r} of ~/.aws/credentials"
        )
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    endpoint = (_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or profile.get("endpoint_url", "")).rstrip("/")
    if endpoint and not (_ENDPOINT.fullmatch(endpoint) and _port(endpoint) < 2**16):
        raise InputError("the S3 endpoint (AWS_ENDPOINT_URL) must be http://HOST[:PORT] or https://HOST[:PORT]")
    if not re.fullmatch(r"[!-~]+", key + (token or "")) or not re.fullmatch(r"[\w-]+", region, re.ASCII):
        raise InputError("the S3 access key, session token or region holds a space or another unusable character")
    return Access(key, secret, token, region, endpoint or None)


def _port(endpoint: str) -> int:
    last = endpoint.rpartition(":")[2]
    return int(last) if last.isdigit() else 0


def _variable(*names: str) -> str | None:
    # A secret that came from a file often ends in a newline.
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _section(variable: str, default: str, name: str) -> dict[str, str]:
    file = Path(_variable(variable) or f"~/.aws/{default}").expanduser()
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(file, encoding="utf-8")
    except (configparser.Error, UnicodeError):  # its message would quote the line
        raise InputError(f"{file}: not in the format of an AWS {default} file") from None
    return dict(parser[name]) if parser.has_section(name) else {}
