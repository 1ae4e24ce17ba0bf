"""Measures what tracing adds to a job's step time. The GPU check uses this code too."""
