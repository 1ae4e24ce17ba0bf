"""The one exception that a check raises on purpose."""


class Failure(Exception):
    """Something went wrong with the job or its trace. `stderr` is what the culprit said."""

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr


def require(condition: object, message: str, stderr: str = "") -> None:
    if not condition:
        raise Failure(message, stderr)
