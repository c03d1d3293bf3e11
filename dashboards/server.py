"""Starts and stops the dashboard as a child process. Importing this does not import Streamlit."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from fabricscope.dashboards.demo_control import DemoControl
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.http_access import is_loopback

LOOPBACK = "127.0.0.1"
USUAL_PORTS = range(8501, 8521)
_START_SECONDS = 90


@dataclass(frozen=True)
class Launch:
    """What the child is told. It goes through a pipe, where other users cannot read the password."""

    store: str
    host: str
    port: int
    control: str | None
    password: str | None
    behind_proxy: bool


class DashboardServer:
    """Entering waits until the pages are served. Without a port it takes the first free one from 8501; 0 is any."""

    def __init__(
        self,
        store: str | os.PathLike[str],
        port: int | None = None,
        control: DemoControl | None = None,
        *,
        host: str = LOOPBACK,
        password: str | None = None,
        behind_proxy: bool = False,
    ) -> None:
        if not (is_loopback(host) or password or behind_proxy):
            raise InputError(
                f"listening on {host} would open the store to anyone who can reach it: "
                "give --password-file FILE, or --behind-proxy if a proxy in front asks for a login"
            )
        self.port = _free_port(host, port)
        shown = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        self._address = (shown, self.port)
        self.url = f"http://[{shown}]:{self.port}" if ":" in shown else f"http://{shown}:{self.port}"
        folder = str(control.folder) if control else None
        location = str(store if "://" in str(store) else Path(store).resolve())
        self._launch = Launch(location, host, self.port, folder, password, behind_proxy)
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        # The child leaves when its standard input closes, which also happens if this process is killed. Its own session
        # keeps Ctrl-C from it, and its own folder and environment keep out settings meant for other Streamlit apps.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "fabricscope.dashboards.host"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            cwd=Path(__file__).parent,
            env={name: value for name, value in os.environ.items() if not name.startswith("STREAMLIT_")},
            start_new_session=True,
        )
        try:
            assert self._child.stdin
            self._child.stdin.write(json.dumps(asdict(self._launch)).encode() + b"\n")
            self._wait_until_serving(self._child)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._child and self._child.stdin:
            self._child.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(5)
            self._child.kill()
            self._child.wait()

    def wait(self) -> None:
        """Returns only by an exception: Ctrl-C, or the death of the child."""
        assert self._child
        raise UnavailableError(f"the dashboard stopped by itself, with status {self._child.wait()}")

    def _wait_until_serving(self, child: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while child.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(self._address, timeout=1):
                return
            time.sleep(0.1)
        raise UnavailableError(f"the dashboard did not start on {self.url}; its messages are above")


def _free_port(host: str, wanted: int | None) -> int:
    if wanted is not None and not 0 <= wanted <= 65535:
        raise InputError(f"{wanted} is not a port: they run from 1 to 65535")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in (*USUAL_PORTS, 0) if wanted is None else (wanted,):
        try:
            with socket.create_server((host, port), family=family) as probe:
                return probe.getsockname()[1]
        except OSError as error:
            reason = str(error.strerror).split(" (")[0]
    raise UnavailableError(f"the dashboard cannot listen on {host}:{port}: {reason}; choose another --port or --host")
