"""Lookup tables: their files as people save them, and which version a batch sees."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet
import pytest
from deltalake import write_deltalake
from pyspark.sql.types import IntegerType, StructField

import ppmq
from ppmq.config.pipelines import LookupTable
from ppmq.spark.lookups.tables import Lookup
from tests.spark.rig import checkpoint, forget_the_last_commit, put, rows

ALLOWED = [{"ip": "192.0.2.1", "note": "007"}, {"ip": "192.0.2.7", "note": None}]


def read(tmp_path, kind, content, declared=()):
    (path := tmp_path / "table").write_bytes(content)
    return Lookup("t", LookupTable(**{kind: str(path)}), declared).read().to_pylist()


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("csv", b"ip,note\n192.0.2.1,007\n192.0.2.7,\n"),
        ("csv", b'\xef\xbb\xbf\r\nip, note,\r\n 192.0.2.1 , "007",\r\n,,\r\n\r\n192.0.2.7'),
        ("json", b'\xef\xbb\xbf{"ip":"192.0.2.1","note":"007"}\r\n\r\n{"ip":"192.0.2.7"}'),
        ("json", b'[\n {"ip": "192.0.2.1", "note": "007"},\n {"ip": "192.0.2.7"}\n]'),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, kind, content):
    assert read(tmp_path, kind, content) == ALLOWED


@pytest.mark.parametrize(
    ("kind", "content", "complaint"),
    [
        ("csv", b"", "first line must name the columns"),
        ("csv", b"ip;note\na;b\n", "commas"),
        ("csv", b"ip\na,b\n", "line 2 has more cells"),
        ("csv", b"A title,\nip,note\n", "line 2 has more cells"),
        ("csv", b'ip\n"a\nb\n', "quote is not closed"),
        ("csv", "ip\na\n".encode("utf-16"), "not UTF-8"),
        ("json", b'{"ip":"a"}\n{"ip":', "line 2 is not JSON"),
        ("json", b'["a"]', "row 1 is not a JSON object"),
        ("parquet", b"ip\na\n", "Parquet"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, kind, content, complaint):
    with pytest.raises(ppmq.Error, match=f"Tables.t: .*{complaint}"):
        read(tmp_path, kind, content)


def test_a_tables_schema_converts_its_cells(tmp_path):
    port = [StructField("port", IntegerType())]
    assert read(tmp_path, "csv", b"Port,note\n22,ssh\n", port) == [{"port": 22}]
    with pytest.raises(ppmq.Error, match=r"line 3: t\.port is not of type INT"):
        read(tmp_path, "csv", b"port\n22\nssh\n", port)
    with pytest.raises(ppmq.Error, match="row 2 has none of the Schema's columns"):
        read(tmp_path, "json", b'{"port": null}\n{"Port": 22}\n', port)


def test_a_json_table_that_has_lost_one_of_its_schemas_columns_is_refused(tmp_path):
    columns = [StructField("port", IntegerType()), StructField("limit", IntegerType())]
    sparse = [{"port": 22, "limit": None}, {"port": 80, "limit": None}]
    assert read(tmp_path, "json", b'{"port": 22}\n{"port": 80, "limit": null}', columns) == sparse
    assert read(tmp_path, "json", b"[]", columns) == []
    with pytest.raises(ppmq.Error, match="no row has the column 'limit'"):
        read(tmp_path, "json", b'{"port": 22, "Limit": 5}', columns)


def test_a_parquet_table_may_have_the_types_that_pandas_and_polars_write(tmp_path):
    columns = {
        "hits": pa.array([2**32 - 1], pa.uint32()),
        "at": pa.array([1_000_001_999], pa.timestamp("ns")),
    }
    pyarrow.parquet.write_table(pa.table(columns), path := tmp_path / "table")
    rows = Lookup("t", LookupTable(parquet=str(path))).read().to_pylist()
    assert rows == [{"hits": 2**32 - 1, "at": datetime(1970, 1, 1, 0, 0, 1, 1)}]


@pytest.mark.parametrize("kind", ["parquet", "delta"])
def test_a_table_has_a_new_version_when_rows_are_added(tmp_path, kind):
    lookup, versions = Lookup("t", LookupTable(**{kind: str(tmp_path)})), set()
    for index, row in enumerate(pa.Table.from_pylist(ALLOWED).to_batches(1)):
        if kind == "delta":
            write_deltalake(tmp_path, row, mode="append")
        else:
            pyarrow.parquet.write_table(pa.table(row), tmp_path / f"{index}.parquet")
        versions |= {lookup.version(), lookup.version()}
    assert len(versions) == 2
    assert lookup.read().sort_by("ip").to_pylist() == ALLOWED


@pytest.mark.timeout(300)
def test_a_replay_sees_the_table_as_its_batch_did_and_the_next_batch_sees_it_as_it_is(
    serve_pipeline, run_once, tmp_path
):
    (allow := tmp_path / "allow.csv").write_text("ip\na\n")
    sql = "SELECT count(*) AS n FROM messages LEFT ANTI JOIN allow USING (ip)"
    daemon = serve_pipeline(
        {"History": {"Size": 9}}, Schema="ip STRING", Tables={"allow": {"Csv": str(allow)}}, Sql=sql
    )
    put(daemon, {"ip": "a"}, {"ip": "b"})
    run_once(daemon)
    forget_the_last_commit(daemon)
    allow.write_text("ip,unused\na,1\nb,2\n")
    put(daemon, {"ip": "b"}, {"ip": "c"})
    run_once(daemon)
    assert rows(daemon) == [{"n": 1}, {"n": 2}]
    assert len(list((checkpoint(daemon) / "tables").iterdir())) <= 3
