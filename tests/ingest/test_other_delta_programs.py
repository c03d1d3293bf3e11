"""What other programs can read of a store, and what they can turn on in it."""

import tarfile

import pyarrow.fs
import pytest
from deltalake import DeltaTable, TableFeatures

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.errors import UnavailableError
from tests.analytics.made_up import STORM, analysis, job, links, queues
from tests.environment import REPOSITORY

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def assert_every_column_filters(store):
    for folder in (one for one in store.tables.values() if one.version() is not None):
        files = pyarrow.fs.SubTreeFileSystem(folder.uri, pyarrow.fs.LocalFileSystem())
        dataset, rows = DeltaTable(folder.uri).to_pyarrow_dataset(filesystem=files), folder.read()
        for column in (one for one in rows if one.name in dataset.schema.names and not one.dtype.is_nested()):
            field, where = pyarrow.dataset.field(column.name), f"{folder.table.name}.{column.name}"
            assert dataset.count_rows(filter=field.is_null()) == column.null_count(), where
            for value in column.drop_nulls().tail(1):
                assert dataset.count_rows(filter=field == value) == (column == value).sum(), where


def test_deltalakes_arrow_reader_can_filter_on_any_column(tmp_path):
    analysis(store=(store := Store.create(tmp_path)), queues=queues(STORM), collectives=job())
    StoreMaintenance(store, MaintenanceSettings(), thorough=True).round()
    assert_every_column_filters(store)


@pytest.mark.parametrize(
    "write", [Store.create, lambda path: StoreMaintenance(Store.open(path), MaintenanceSettings()).round()]
)
def test_so_it_can_in_an_older_store_once_that_is_opened_for_writing(tmp_path, write):
    with tarfile.open(REPOSITORY / "tests" / "fixtures" / "store-v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    write(tmp_path / "store")
    assert_every_column_filters(Store.open(tmp_path / "store"))


def test_which_columns_have_values_is_still_known_from_a_checkpoint(tmp_path):
    folder = Store.create(tmp_path).tables["queues"]
    folder.append(queues(samples=2))
    folder.maintain(DeltaTable.create_checkpoint)
    folder.append(queues(samples=1))
    files = Store.open(tmp_path).tables["queues"].listing().between(0, None)
    assert sorted(files.select("num_records", "null_count.depth_bytes", "null_count.gbps").rows()) == [
        (24, 6, 24),
        (48, 12, 48),
    ]


TURNED_ON = {
    "writer version 3": lambda table: table.alter.add_constraint({"fast": "speed_gbps > 1"}),
    "writer version 4": lambda table: table.alter.set_table_properties({"delta.enableChangeDataFeed": "true"}),
    "appendOnly": lambda table: table.alter.set_table_properties({"delta.appendOnly": "true"}),
    "checkConstraints": lambda table: table.alter.add_feature(TableFeatures.CheckConstraints, True),
}


@pytest.mark.parametrize("feature", TURNED_ON)
def test_a_table_with_a_writer_feature_that_we_lack_is_read_and_not_written(tmp_path, feature):
    (store := Store.create(tmp_path)).upsert("links", links())
    TURNED_ON[feature](theirs := DeltaTable(tmp_path / "links"))
    theirs.create_checkpoint()
    for opened in (store, Store.create(tmp_path)):
        with pytest.raises(UnavailableError, match=f"cannot write .*{feature}"):
            opened.upsert("links", links().with_columns(speed_gbps=0.5))
        with pytest.raises(UnavailableError, match=feature):
            StoreMaintenance(opened, MaintenanceSettings()).round()
        assert (opened.read("links").equals(links()), opened.version("links")) == (True, theirs.version())
