"""Real Spark runs the manual's queries. `cargo xtask spark` installs it, and runs this."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import gpu, job, systrace
from harness.network import private_network
from harness.trace import Trace

MANUAL = (Path(__file__).parents[1] / "docs/spark.md").read_text()
[OPENING] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
# Each query, and the view that its heading names, if any.
QUERIES = re.findall(r"^## [^\n`]*(?:`(\w+)`)?\n.*?```sql\n(.*?)```", MANUAL, re.DOTALL | re.M)
DRIVER = f"""{OPENING}
import json, sys
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
spark = spark.config("spark.sql.shuffle.partitions", "2").getOrCreate()
open_trace(spark, sys.argv[1])
print(json.dumps([[row.asDict() for row in spark.sql(it).collect()] for it in sys.argv[2:]]))
"""


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    trace = Trace(tmp_path_factory.mktemp("ranks"))
    for rank in range(2):
        with contextlib.ExitStack() as stack:
            running = stack.enter_context(job.start(env=gpu.environment(RANK=str(rank))))
            running.load("device.fsdp2")
            stack.enter_context(systrace.attach(running.pid, trace))
            running.run(5 + rank)
    return trace


def test_the_queries_give_what_the_views_do(trace):
    assert len(QUERIES) == MANUAL.count("```sql") > 0
    for view, query in QUERIES:
        rows = trace.sql(query)
        assert rows, query
        if view:
            of_view = trace.rows(f"SELECT {', '.join(rows[0])} FROM {view}")
            assert sorted(of_view) == sorted(tuple(it.values()) for it in rows), view


@pytest.mark.skipif("SYSTRACE_TEST_SPARK" not in os.environ, reason="run `cargo xtask spark`")
def test_spark_gives_what_systrace_does(trace, tmp_path):
    python, queries = os.environ["SYSTRACE_TEST_SPARK"], [query for _, query in QUERIES]
    env = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
    with private_network() as network:
        command = [*network, python, "-c", DRIVER, trace.path, *queries]
        env |= {"PYSPARK_PYTHON": python}
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\nSpark needs Java 17 or later"
    assert json.loads(done.stdout.splitlines()[-1]) == [trace.sql(query) for query in queries]
