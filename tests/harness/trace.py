"""A trace, seen through `systrace sql`."""

import json
from collections import Counter

from harness import systrace
from harness.profile import function_name
from jobs.process import wait_until


def during(log, column="start_ns"):
    """An SQL condition for the time that a job's log of iterations covers."""
    return f"{column} BETWEEN {log[0]['start_ns']} AND {log[-1]['end_ns']}"


def times(count, counter):
    return Counter({key: count * value for key, value in counter.items()})


class Trace:
    def __init__(self, folder, name="trace"):
        self.path = folder / name

    def sql(self, query):
        return json.loads(systrace.output("sql", self.path, query, "--format", "json"))

    def rows(self, query):
        return [tuple(row.values()) for row in self.sql(query)]

    def column(self, query):
        return [value for (value,) in self.rows(query)]

    def value(self, query):
        [value] = self.column(query)
        return value

    def count(self, rows):
        return self.value(f"SELECT count(*) FROM {rows}")

    def source(self, name):
        [source] = self.sql(f"SELECT * FROM sources WHERE source = '{name}'")
        return source

    def wait_until_live(self, *sources):
        """A launched job is recorded from its first source on, and the others join later."""
        query = "SELECT source FROM sources WHERE start_ns IS NOT NULL"
        wait_until(lambda: set(self.column(query)) >= set(sources), f"{sources} are live")

    def losses(self):
        return self.sql("SELECT source, reason, sum(count) AS count FROM losses GROUP BY 1, 2")

    def op_counts(self, log):
        return Counter(self.column(f"SELECT name FROM ops WHERE kind = 'op' AND {during(log)}"))

    def paths(self, log):
        """As `Profile.paths`. The backward span has no counterpart there, so it is left out."""
        query = f"SELECT id, parent_id, kind, name FROM ops WHERE {during(log)}"
        spans = {span["id"]: span for span in self.sql(query)}

        def path(span):
            above = () if span["parent_id"] is None else path(spans[span["parent_id"]])
            return above if span["kind"] == "autograd" else (*above, span["name"])

        return Counter(path(span) for span in spans.values() if span["kind"] != "autograd")

    def all_paths(self, log):
        """As `Profile.all_paths`."""
        query = f"SELECT id, parent_id, name FROM ops WHERE {during(log)}"
        spans = {id: (parent_id, name) for id, parent_id, name in self.rows(query)}

        def path(id):
            return () if id is None else (*path(spans[id][0]), spans[id][1])

        return Counter(map(path, spans))

    def inputs(self, log):
        """As `Profile.inputs`."""
        rows = self.rows(f"SELECT name, input_shapes, input_dtypes FROM ops WHERE {during(log)}")
        return Counter(
            (name, *(str(json.loads(text or "[]")) for text in inputs)) for name, *inputs in rows
        )

    def is_complete(self):
        return json.loads((self.path / "manifest.json").read_text())["complete"]

    def kernels(self, log):
        """As `Profile.kernels`, for the kernels that were launched during `log`."""
        rows = self.rows(f"""
            SELECT o.name AS op, c.name AS call, k.name AS kernel
            FROM kernels k
            JOIN runtime_calls c ON c.id = k.call_id
            LEFT JOIN ops o ON o.id = k.op_id
            WHERE {during(log, "c.start_ns")}""")
        return Counter((op, call, function_name(kernel)) for op, call, kernel in rows)

    def launches(self, log):
        """As `kernels`, without the kernels' names."""
        return Counter((op, call) for op, call, _ in self.kernels(log).elements())
