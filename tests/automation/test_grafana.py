import json
import re
from urllib.parse import urlencode

import pytest

from tests.alerts.harness import get
from tests.alerts.test_metrics import busy, server  # noqa: F401
from tests.environment import REPOSITORY
from tests.site.servers import prometheus
from tests.waiting import eventually

DASHBOARD = json.loads((REPOSITORY / "deploy" / "grafana" / "dashboard.json").read_text())


@pytest.mark.slow
def test_every_query_has_an_answer_with_its_legend_on_a_real_prometheus(busy, tmp_path):  # noqa: F811
    scrape = {
        "job_name": "east",
        "scrape_interval": "200ms",
        "static_configs": [{"targets": [f"127.0.0.1:{busy.port}"]}],
    }
    with prometheus(tmp_path, config={"scrape_configs": [scrape]}) as url:

        def ask(query):
            filled = query.replace("$job", "east").replace("$__rate_interval", "1m")
            return json.loads(get(f"{url}/api/v1/query?{urlencode({'query': filled})}"))["data"]["result"]

        metric, label = re.fullmatch(
            r"label_values\((\w+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]
        ).groups()
        assert eventually(lambda: ask(f"rate({metric}[1m])"))[0]["metric"][label] == "east"
        shown = {}
        for panel in DASHBOARD["panels"]:
            for target in panel["targets"]:
                series = ask(target["expr"])
                assert series, target["expr"]
                assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= series[0]["metric"].keys()
                shown[panel["title"]] = float(series[0]["value"][1])
    expected = {
        "Open pages": 1,
        "Open warnings": 0,
        "Failing receivers": 1,
        "Failing detectors": 0,
        "Alerts waiting": 2,
    }
    assert expected.items() <= shown.items()
    assert (shown["Load after the worst failure"], shown["Tails of collectives"]) == (1.4, 3)
