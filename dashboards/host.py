"""The dashboard's own process, as `DashboardServer` starts it."""

import json
import os
import signal
import sys
import threading
from typing import Any

from fabricscope.dashboards.server import Launch
from fabricscope.model.http_access import is_loopback

_THEME = {
    "theme.baseFontSize": 15,
    "theme.baseRadius": "6px",
    "theme.paddingTop": "0.5rem",
    "theme.headingFontSizes": ["1.6rem", "1.3rem", "1.1rem", "1rem", "1rem", "1rem"],
    "theme.light.primaryColor": "#0072B2",
    "theme.dark.primaryColor": "#2F8FCB",
}


def options(launch: Launch) -> dict[str, Any]:
    # Any web page can point a name of its own at 127.0.0.1, so an open dashboard answers only to its real names.
    open_on_loopback = is_loopback(launch.host) and not (launch.password or launch.behind_proxy)
    return _THEME | {
        "server.address": launch.host,
        "server.port": launch.port,
        "server.allowedHosts": ["localhost", "127.0.0.1", "::1", launch.host] if open_on_loopback else ["*"],
        "server.baseUrlPath": "",
        "server.headless": True,
        "server.enableCORS": True,
        "server.enableXsrfProtection": True,
        "server.enableAgentApi": False,
        "server.fileWatcherType": "none",
        "browser.gatherUsageStats": False,
        "client.toolbarMode": "minimal",
        "client.showErrorDetails": "type",
        "client.showErrorLinks": False,
        "global.developmentMode": False,
        # A large element may be sent as a reference to the browser's copy. When a click meets a refresh, that copy
        # can be gone, or the reference can outlive the elements before it, and either freezes the page.
        "global.minCachedMessageSize": sys.maxsize,
        "logger.level": "warning",
        "logger.hideWelcomeMessage": True,
        "runner.postScriptGC": False,
    }


def forbid_address_lookups() -> None:
    """Streamlit asks a server on the internet for this machine's address whenever it meets an unknown origin."""
    from streamlit import net_util

    net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]


def _leave_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    if hasattr(os, "killpg") and os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)  # takes a running SQL worker along
    os._exit(0)


def main() -> None:
    launch = Launch(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_leave_with_parent, daemon=True).start()

    import streamlit as st
    from starlette.middleware import Middleware

    from fabricscope.dashboards.app import show
    from fabricscope.dashboards.demo_control import DemoControl
    from fabricscope.dashboards.guard import Guard
    from fabricscope.dashboards.visit import Site
    from fabricscope.ingest.store import Store

    forbid_address_lookups()
    site = Site(Store.open(launch.store), DemoControl(launch.control) if launch.control else None)

    def run() -> None:
        show(site)

    st.App(run, middleware=[Middleware(Guard, launch.password, launch.port)]).run(config=options(launch))


if __name__ == "__main__":
    main()
