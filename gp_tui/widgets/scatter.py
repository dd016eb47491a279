"""A scatter plot that uses every cell it is given, and takes any number of points."""

import numpy as np
from textual.content import Content
from textual.widget import Widget

from glitchprober.engine.records.vocabulary import Flags, Floats
from glitchprober.gp_tui.plots import LEGEND, scatter
from glitchprober.gp_tui.widgets.lines import BAD, DOUBTFUL, GOOD


def marked(line: str) -> Content:
    """A line of a scatter plot, in colour."""
    content = Content(line)
    for mark, style in ((r"·+", GOOD), (r"\++", DOUBTFUL), (r"x+", BAD)):
        content = content.highlight_regex(mark, style=style)
    return content


class Scatter(Widget):
    def __init__(self, id: str) -> None:
        super().__init__(id=id, classes="box")
        self.border_subtitle = LEGEND
        self._points: Floats = np.empty((0, 2), dtype=np.float32)
        self._failed: Flags = np.empty(0, dtype=bool)

    def plot(self, points: Floats, failed: Flags) -> None:
        self._points, self._failed = points, failed
        self.refresh()

    def render(self) -> Content:
        if not len(self._points) or not self.size.area:
            return Content()
        return Content("\n").join(map(marked, scatter(self._points, self._failed, *self.size)))
