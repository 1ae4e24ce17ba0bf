"""Reads the binary's Arrow stream. Only this needs pyarrow."""

from __future__ import annotations

import json

try:
    import pyarrow as pa
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Trace.sql needs pyarrow: pip install pyarrow") from error


def read(path: str) -> pa.Table:
    """The rows stay in the file's pages, which outlast its name and its descriptor."""
    with pa.memory_map(path) as stream:
        table = pa.ipc.open_stream(stream).read_all()
    metadata = table.schema.metadata
    for_pandas = {
        "index_columns": [],
        "column_indexes": [],
        "columns": [
            {
                "name": name,
                "field_name": name,
                "pandas_type": str(column.type),
                "numpy_type": dtype,
                "metadata": None,
            }
            for name, column in zip(table.column_names, table.columns)
            if column.null_count and (dtype := nullable_dtype(column.type))
        ],
        "attributes": {"caveats": json.loads(metadata[b"systrace.caveats"])},
    }
    return table.replace_schema_metadata({**metadata, b"pandas": json.dumps(for_pandas)})


def nullable_dtype(kind: pa.DataType) -> str | None:
    """Otherwise pandas makes floats of integers with a NULL, which rounds times and ids."""
    if pa.types.is_integer(kind):
        return str(kind).replace("u", "U").replace("int", "Int")
    return "boolean" if pa.types.is_boolean(kind) else None
