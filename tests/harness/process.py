from jobs.process import PATIENCE_S, Process, wait_until  # noqa: F401
