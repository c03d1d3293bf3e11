import asyncio
import socket
import subprocess
import urllib.request
from urllib.parse import urlsplit

import pytest
from streamlit import net_util
from streamlit.web.server.server_util import is_url_from_allowed_origins
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fabricscope.cli.commands.dashboard import command
from fabricscope.dashboards.guard import Guard
from fabricscope.dashboards.host import forbid_address_lookups, options
from fabricscope.dashboards.server import DashboardServer, Launch
from fabricscope.model.errors import InputError, UnavailableError
from tests.environment import CLI
from tests.waiting import eventually


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_it_answers_only_to_its_own_name_and_leaves_when_its_parent_is_killed(empty, tmp_path):
    started = [*CLI, "dashboard", "--store", str(empty.path), "--port", "0"]
    with subprocess.Popen(started, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as parent:
        try:
            url = parent.stdout.readline().strip()
            port = urlsplit(url).port
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
                assert "default-src 'self'" in page.headers["Content-Security-Policy"]

            def open_stream(name):
                return connect(f"ws://{name}:{port}/_stcore/stream", sock=socket.create_connection(("127.0.0.1", port)))

            with open_stream("localhost"):
                pass
            with pytest.raises(InvalidStatus), open_stream("other.invalid"):
                pass
        finally:
            parent.kill()
    eventually(lambda: not listens(port))


def test_listening_beyond_loopback_needs_a_login(empty, monkeypatch):
    monkeypatch.setattr("fabricscope.dashboards.server._free_port", lambda host, port: 1)  # so that nothing is bound
    with pytest.raises(InputError, match="--password-file"):
        DashboardServer(empty.path, host="0.0.0.0")
    assert DashboardServer(empty.path, host="0.0.0.0", password="secret").url == "http://127.0.0.1:1"
    assert DashboardServer(empty.path, host="::", behind_proxy=True).url == "http://[::1]:1"


def test_a_busy_port_and_a_weak_password_are_explained(empty, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(UnavailableError, match="another --port"):
        command(empty.path, busy.getsockname()[1])
    (tmp_path / "password").write_text("\n")
    with pytest.raises(InputError, match="at least 12"):
        command(empty.path, password_file=tmp_path / "password")


@pytest.mark.parametrize("kind", ["http", "websocket"])
@pytest.mark.parametrize(
    ("headers", "admitted"),
    [
        ({}, False),
        ({b"authorization": b"Basic bWU6c2VjcmV0"}, True),
        ({b"authorization": b"Basic bWU6d3Jvbmc="}, False),
        ({b"authorization": b"Basic \xff="}, False),
        ({b"cookie": b"fabricscope_1=\xff"}, False),
    ],
)
def test_the_login_guards_pages_and_the_stream(kind, headers, admitted):
    reached = []

    async def app(*_):
        reached.append(True)

    async def send(_):
        pass

    asyncio.run(Guard(app, "secret", 1)({"type": kind, "headers": list(headers.items())}, None, send))
    assert bool(reached) == admitted


def test_no_statistics_and_no_address_lookups(monkeypatch):
    assert options(Launch("store", "127.0.0.1", 1, None, None, False))["browser.gatherUsageStats"] is False
    asked = []
    for lookup in ("get_external_ip", "get_internal_ip"):
        monkeypatch.setattr(net_util, lookup, lambda: asked.append(True))
    assert not is_url_from_allowed_origins("http://other.invalid")
    assert asked
    asked.clear()
    forbid_address_lookups()
    assert not is_url_from_allowed_origins("http://other.invalid")
    assert not asked
