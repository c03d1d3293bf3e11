import re

import pytest
import yaml

from fabricscope.analytics.sql import connect
from fabricscope.analytics.sql.named_queries import named_queries
from fabricscope.analytics.sql.reference import reference_page
from fabricscope.config import Config
from fabricscope.ingest.store.maintenance.schedule import StoreMaintenance
from tests.environment import REPOSITORY
from tests.sql import stores

DOCS = REPOSITORY / "docs"


def test_the_table_reference_is_current():
    renew = "run: python -m fabricscope.analytics.sql.reference > docs/tables.md"
    assert (DOCS / "tables.md").read_text(encoding="utf-8") == reference_page(), renew


def test_every_named_query_is_listed():
    page = (DOCS / "sql.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(\w+)` \| (.*\?) \|$", page, re.MULTILINE) == [
        (one.name, one.question) for one in named_queries().values()
    ]


def test_the_examples_run(known):
    page = (DOCS / "sql.md").read_text(encoding="utf-8")
    (query,) = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    assert connect(known).sql(query).fetchall()[0][:2] == ("leaf1", "p2")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(code.replace('"store"', repr(str(known.path))), names)
    assert names["incidents"]["root_device"].to_list() == ["host3"]
    assert names["samples"].num_rows == 4 * 60


def test_the_examples_of_history_run(tmp_path):
    page, store = (DOCS / "history.md").read_text(encoding="utf-8"), stores.build(tmp_path)
    (settings,), (query,) = (re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("yaml", "sql"))
    StoreMaintenance(store, Config(**yaml.safe_load(settings)).pipeline, thorough=True).round()
    assert connect(store).sql(query).fetchall()[0] == ("leaf1", "p2", pytest.approx(20), 1, 7)
