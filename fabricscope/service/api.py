"""The read-only HTTP API: incidents, with what has been said of them."""

import hmac
import json
import threading
from collections.abc import Mapping, Sequence
from email.message import Message
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from fabricscope.analytics.alerts.notice import linked
from fabricscope.analytics.incidents.desk import Incidents
from fabricscope.analytics.incidents.handling import HandledIncident
from fabricscope.config import Config
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import diagnosed_through, last_revision
from fabricscope.model.derived_tables import INCIDENT_NOTES
from fabricscope.model.errors import FabricscopeError, InputError
from fabricscope.model.http_access import header_value, is_loopback
from fabricscope.model.settings import validate
from fabricscope.model.units import DAY, parse_duration, parse_time
from fabricscope.service.openapi import DESCRIPTION, INCIDENTS, ListQuery, openapi

_RECENT_NS = DAY
_KEPT_LISTS = 4


class Reply(NamedTuple):
    status: HTTPStatus
    body: bytes
    headers: Mapping[str, str]


class _RefusedError(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Api:
    """It answers from the store, so every process of a service gives the same answers."""

    def __init__(self, store: Store, config: Config, on_loopback: bool) -> None:
        self._store, self._incidents, self._alerts = store, Incidents(store), config.alerts
        self._token, self._on_loopback = config.api.token, on_loopback
        self._listed = lru_cache(_KEPT_LISTS)(self._list)
        # However many clients there are, they get one thread's time, and diagnosis keeps the rest.
        self._turn = threading.Lock()
        if self._token:
            header_value("api.token", self._token)  # A missing secret should stop the start.

    def answer(self, target: str, headers: Message) -> Reply:
        try:
            self._admit(headers)
            with self._turn:
                return _reply(HTTPStatus.OK, self._get(*target.partition("?")[::2]))
        except _RefusedError as error:
            return _reply(error.status, {"error": str(error)})
        except (FabricscopeError, OSError):
            return _reply(HTTPStatus.SERVICE_UNAVAILABLE, {"error": "the store or the API's token cannot be read"})

    def _admit(self, headers: Message) -> None:
        if self._token:
            scheme, _, given = str(headers.get("Authorization", "")).partition(" ")
            matches = hmac.compare_digest(given.strip().encode(), self._token.reveal().strip().encode())
            if scheme.lower() != "bearer" or not given.strip() or not matches:
                raise _RefusedError(HTTPStatus.UNAUTHORIZED, "send the header Authorization: Bearer TOKEN")
        # A web page can make a browser call loopback under the page's own host name.
        elif not (self._on_loopback and is_loopback(_host(headers))):
            raise _RefusedError(HTTPStatus.FORBIDDEN, "beyond loopback the API needs api.token in the config file")

    def _get(self, path: str, query: str) -> dict[str, Any]:
        if path == DESCRIPTION:
            return openapi()
        if path.rstrip("/") == INCIDENTS:
            try:
                return self._page(query)
            except InputError as error:
                raise _RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
        if not path.startswith(f"{INCIDENTS}/"):
            raise _RefusedError(HTTPStatus.NOT_FOUND, f"try {INCIDENTS}, or {DESCRIPTION}")
        wanted = unquote(path.removeprefix(f"{INCIDENTS}/"))
        for incident in self._listed(last_revision(self._store), self._store.version(INCIDENT_NOTES.name)):
            if incident.id == wanted:
                return linked(incident, self._alerts)
        raise _RefusedError(HTTPStatus.NOT_FOUND, f"there is no incident {wanted!r}")

    def _page(self, query: str) -> dict[str, Any]:
        """The order changes as incidents do harm, so later pages are cut from the log as the first page saw it."""
        given = dict(pairs := parse_qsl(query, keep_blank_values=True))
        if len(given) < len(pairs):
            raise InputError("query: give each parameter once")
        asked = validate(ListQuery, given, "query")
        if asked.cursor:
            revision, since_ns, offset = map(int, asked.cursor.split("."))
        else:
            revision, since_ns, offset = last_revision(self._store), self._since_ns(asked.since), 0
        filters = asked.model_dump(include={"state", "severity", "kind", "job", "device"})
        listed = self._listed(revision, self._store.version(INCIDENT_NOTES.name), **filters)
        found, end = [one for one in listed if one.end_ns is None or one.end_ns >= since_ns], offset + asked.limit
        following = f"{INCIDENTS}?{urlencode(given | {'cursor': f'{revision}.{since_ns}.{end}'})}"
        return {
            "incidents": [linked(one, self._alerts) for one in found[offset:end]],
            "total": len(found),
            "next": following if end < len(found) else None,
        }

    def _list(self, revision: int, notes_version: int | None, **filters: Any) -> Sequence[HandledIncident]:
        """`notes_version` only keeps an outdated list from being reused."""
        return self._incidents.list(revision=revision, **filters)

    def _since_ns(self, since: str | None) -> int:
        if since and since.isascii() and since.isdecimal():
            return int(since)
        if since and "-" in since:
            # In a query, an unescaped + has become a space.
            return max(0, parse_time(since.replace(" ", "+") if "T" in since else since))
        return max(0, (diagnosed_through(self._store) or 0) - (parse_duration(since) if since else _RECENT_NS))


def _host(headers: Message) -> str:
    try:
        return urlsplit(f"//{headers.get('Host', 'localhost')}").hostname or ""
    except ValueError:
        return ""


def _reply(status: HTTPStatus, body: Mapping[str, Any]) -> Reply:
    headers = {"Content-Type": "application/json", "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    if status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    return Reply(status, json.dumps(body).encode(), headers)
