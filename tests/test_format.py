"""Every release opens the stored traces of each earlier format, and refuses a newer one."""

import hashlib
import json
import shutil
from collections import Counter
from pathlib import Path

import perfetto
import pyarrow.parquet
import pytest
from harness import systrace
from harness.reports import report
from harness.trace import Trace

STORED = Path(__file__).with_name("fixtures") / "format-1"
# Users hold traces like these, so they are never recorded again.
CHECKSUM = "14590f67cdf75614d4b623e4be8b705901620caf4df662646d2012d0e933503e"
TABLES = sorted(it.parent.name for it in STORED.glob("whole/*/rank=0"))


def checksum(folder):
    digest = hashlib.sha256()
    for path in sorted(it for it in folder.rglob("*") if it.is_file()):
        digest.update(f"{path.relative_to(folder)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def copy_of(name, folder):
    shutil.copytree(STORED / name, folder / name)
    return Trace(folder, name)


@pytest.fixture
def whole(tmp_path):
    return copy_of("whole", tmp_path)


def unordered(rows):
    return Counter(frozenset(row.items()) for row in rows)


def test_the_stored_traces_have_not_changed():
    assert len(TABLES) == 16 and checksum(STORED) == CHECKSUM


@pytest.mark.parametrize("table", TABLES)
def test_every_stored_row_and_column_is_read(whole, table):
    stored = pyarrow.parquet.read_table(STORED / "whole" / table)
    columns = ", ".join(f'"{it}"' for it in stored.column_names)
    assert stored.num_rows > 0
    assert unordered(whole.sql(f"SELECT {columns} FROM {table}")) == unordered(stored.to_pylist())


def test_every_command_takes_it_and_leaves_it_alone(whole, tmp_path):
    assert "incomplete" not in systrace.run("report", whole.path).stderr
    assert report(whole.path)["verdict"]
    systrace.output("report", whole.path, "--html", tmp_path / "report.html")
    systrace.output("diff", whole.path, whole.path)
    systrace.output("export", whole.path, "--format", "folded", "-o", tmp_path / "stacks.folded")
    views = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'"
    for view in whole.column(views):
        whole.sql(f"SELECT * FROM {view}")
    kernels = Counter(pyarrow.parquet.read_table(STORED / "whole/kernels")["name"].to_pylist())
    for export in (tmp_path / "export.json", tmp_path / "export.pftrace"):
        systrace.output("export", whole.path, "-o", export)
        shown = Counter(it["name"] for it in perfetto.query(export, "SELECT name FROM slice"))
        assert {name: shown[name] for name in kernels} == kernels
    assert checksum(whole.path) == checksum(STORED / "whole")


def test_the_killed_one_opens_with_the_rows_that_it_held(tmp_path):
    def ids(pattern):
        files = (STORED / "killed").glob(pattern)
        return [it for file in files for it in pyarrow.parquet.ParquetFile(file).read()["id"]]

    written, held = ids("ops/*/*.parquet"), ids(".held/ops+*")
    killed = copy_of("killed", tmp_path)
    assert held and "incomplete" in systrace.run("report", killed.path).stderr
    assert killed.column("SELECT id FROM ops ORDER BY id") == sorted(
        it.as_py() for it in written + held
    )


@pytest.mark.parametrize(
    "command",
    [
        "report TRACE",
        "sql TRACE VALUES(1)",
        "export TRACE -o export.json",
        "diff TRACE TRACE",
        "upload .",
    ],
)
def test_a_newer_version_is_refused_and_left_alone(tmp_path, command):
    spooled = copy_of("killed", tmp_path).path.rename(tmp_path / "content")
    (tmp_path / "destination").write_text("s3://bucket/trace")
    (spooled / "manifest.json").write_text(json.dumps({"format": "systrace", "version": 2}))
    before = checksum(tmp_path)
    store = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    keys = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up"}
    done = systrace.run(
        *command.replace("TRACE", "content").split(), cwd=tmp_path, env=store | keys
    )
    assert done.returncode == 1 and "version 2" in done.stderr and "upgrade" in done.stderr
    assert checksum(tmp_path) == before
