"""Other tools read a real capture with no help: DuckDB, pyarrow and Perfetto."""

from collections import Counter

import duckdb
import perfetto
import pyarrow.parquet
import pytest
from harness import systrace

TABLES = ["ops", "runtime_calls", "kernels", "copies", "steps", "processes", "devices", "sources"]


def unordered(rows):
    return Counter(frozenset(row.items()) for row in rows)


@pytest.fixture
def trace(attached_gpu_capture):
    return attached_gpu_capture[0]


@pytest.mark.parametrize("table", TABLES)
def test_duckdb_and_pyarrow_read_the_same_rows(trace, table):
    ours = unordered(trace.sql(f"SELECT * FROM {table}"))
    assert ours

    result = duckdb.sql(f"SELECT * FROM '{trace.path}/{table}/*/*.parquet'")
    rows = [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]
    assert unordered(rows) == ours

    assert unordered(pyarrow.parquet.read_table(trace.path / table).to_pylist()) == ours


def test_a_table_without_rows_can_be_read(trace):
    assert duckdb.sql(f"SELECT reason FROM '{trace.path}/losses/*/*.parquet'").fetchall() == []
    assert pyarrow.parquet.read_table(trace.path / "losses").num_rows == 0


def test_duckdb_answers_a_join_the_same_way(trace):
    query = """
        SELECT o.name, count(*) AS launches, CAST(sum(k.dur_ns) AS BIGINT) AS gpu_ns
        FROM kernels k JOIN ops o ON o.id = k.op_id GROUP BY o.name ORDER BY o.name"""
    with duckdb.connect() as database:
        for table in ("ops", "kernels"):
            database.read_parquet(f"{trace.path}/{table}/*/*.parquet").create_view(table)
        assert database.sql(query).fetchall() == trace.rows(query) != []


def test_perfetto_loads_every_slice_and_flow(trace, tmp_path):
    export = tmp_path / "export.json"
    systrace.output("export", trace.path, "--format", "chrome", "-o", export)
    problems, slices, flows = perfetto.query_many(
        export,
        [
            perfetto.PROBLEMS,
            "SELECT name FROM slice",
            """SELECT call.name AS call, work.name AS work FROM flow
               JOIN slice call ON call.id = flow.slice_out
               JOIN slice work ON work.id = flow.slice_in""",
        ],
    )
    assert problems == []

    named = " UNION ALL ".join(f"SELECT name FROM {table}" for table in TABLES[:3])
    expected = Counter(trace.column(named))
    shown = Counter(row["name"] for row in slices)
    assert {name: shown[name] for name in expected} == expected
    assert len(slices) == expected.total() + trace.count("copies") + trace.count("steps")

    launches = "SELECT c.name AS call, k.name FROM kernels k JOIN runtime_calls c ON c.id = call_id"
    expected = Counter(trace.rows(launches))
    shown = Counter((row["call"], row["work"]) for row in flows)
    assert {launch: shown[launch] for launch in expected} == expected
    assert len(flows) == expected.total() + trace.count("copies WHERE call_id IS NOT NULL")
