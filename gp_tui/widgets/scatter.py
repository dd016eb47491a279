"""A scatter plot that uses every cell it is given, and takes any number of points."""

import numpy as np
from textual.content import Content
from textual.widget import Widget

from engine.vocabulary import Flags, Floats
from gp_tui.widgets.lines import BAD, DOUBTFUL, GOOD

LEGEND = "· passed  + both  x mostly failed"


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
        down, across = -self._points[:, 1], self._points[:, 0]
        bins = (self.size.height, self.size.width)
        every = np.histogram2d(down, across, bins)[0]
        failed = np.histogram2d(down, across, bins, weights=self._failed)[0]
        kinds = (every > 0).astype(int) + (failed > 0) + (2 * failed > every)
        marks = (" ", ("·", GOOD), ("+", DOUBTFUL), ("x", BAD))
        return Content("\n").join(Content.assemble(*(marks[k] for k in row)) for row in kinds)
