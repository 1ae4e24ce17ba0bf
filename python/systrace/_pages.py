"""Answers that show as text in a terminal, and as more in a notebook."""

from __future__ import annotations

import functools
import html
import json
from collections.abc import Callable
from typing import Any


class Page:
    def __init__(self, text: str, write: Callable[[str], str]) -> None:
        self.text = text
        self._write = write

    @functools.cached_property
    def json(self) -> dict[str, Any]:
        """Every figure, as `--format json` gives them."""
        figures: dict[str, Any] = json.loads(self._write("json"))
        return figures

    def __repr__(self) -> str:
        return self.text.rstrip("\n")


class Report(Page):
    """What bounds the steps, and what to try. `html` is a whole web page."""

    def __init__(self, text: str, html: str, write: Callable[[str], str]) -> None:
        super().__init__(text, write)
        self.html = html

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and script away from the notebook.
        return (
            '<iframe title="systrace report" sandbox="allow-scripts" '
            f'style="width: 100%; height: 800px; border: 0" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )


class Diff(Page):
    """What changed from one trace to another."""

    @functools.cached_property
    def markdown(self) -> str:
        """For a comment on a pull request."""
        return self._write("markdown")

    def _repr_markdown_(self) -> str:
        return self.markdown
