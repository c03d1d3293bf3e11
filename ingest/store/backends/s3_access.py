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

_PARTS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_VARIABLES = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9A-Fa-f:]+\])(:\d{1,5})?", re.ASCII)


@dataclass(frozen=True, repr=False)
class Access:
    key: str
    secret: str
    token: str | None
    region: str
    endpoint: str | None
    """None for AWS itself."""
    source: str
    """Where the keys are from."""

    def hide_in(self, text: str) -> str:
        text = re.sub(r"https?://\S+", "…", text)
        host = (self.endpoint or "").partition("://")[2]
        for value in filter(None, (self.token, self.secret, self.key, host, host.rpartition(":")[0], self.region)):
            text = text.replace(value, "…")
        return text


def find_access() -> Access:
    """Variables come before the profile in the credentials file, and that before the one in the config file."""
    name, credentials = _variable("AWS_PROFILE") or "default", _file("AWS_SHARED_CREDENTIALS_FILE", "credentials")
    profile = _section(_file("AWS_CONFIG_FILE", "config"), "config", name if name == "default" else f"profile {name}")
    profile |= _section(credentials, "credentials", name)
    key, secret, token = (_variable(part.upper()) for part in _PARTS)
    source = _VARIABLES
    if not (key or secret):
        key, secret, token = (profile.get(part) or None for part in _PARTS)
        source = f"the profile {name!r} of {credentials}"
    if not (key and secret):
        raise InputError(f"no S3 credentials: {_lack(source, profile, key or secret)}")
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    endpoint = (_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or profile.get("endpoint_url", "")).rstrip("/")
    if endpoint and not (_ENDPOINT.fullmatch(endpoint) and _port(endpoint) < 2**16):
        raise InputError("the S3 endpoint (AWS_ENDPOINT_URL) must be http://HOST[:PORT] or https://HOST[:PORT]")
    if not re.fullmatch(r"[!-~]+", key + (token or "")) or not re.fullmatch(r"[\w-]+", region, re.ASCII):
        raise InputError("the S3 access key, session token or region holds a space or another unusable character")
    return Access(key, secret, token, region, endpoint or None, source)


def _lack(source: str, profile: dict[str, str], half: str | None) -> str:
    if source == _VARIABLES:
        return f"only one of {_VARIABLES} is set; set both, or neither to use a profile"
    if profile and not half:
        return (
            f"{source} has no keys, and roles, SSO and credential_process are not followed. "
            'Run: eval "$(aws configure export-credentials --format env)"'
        )
    return f"set {_VARIABLES}, or put both in {source}{'' if profile else ', which does not exist'}"


def _port(endpoint: str) -> int:
    last = endpoint.rpartition(":")[2]
    return int(last) if last.isdigit() else 0


def _variable(*names: str) -> str | None:
    # A secret that came from a file often ends in a newline.
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _file(variable: str, default: str) -> Path:
    return Path(_variable(variable) or f"~/.aws/{default}").expanduser()


def _section(file: Path, kind: str, name: str) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(file, encoding="utf-8")
    except (configparser.Error, UnicodeError):  # its message would quote the line
        raise InputError(f"{file}: not in the format of an AWS {kind} file") from None
    return dict(parser[name]) if parser.has_section(name) else {}
