"""What the panes draw from: the same whoever runs the job, and whether or not one is running."""

from dataclasses import dataclass, field

from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.token_index import TokenIndex


@dataclass(frozen=True)
class View:
    results: Results | None = None
    progress: Progress = field(default_factory=lambda: Progress(state="interrupted"))
    version: tuple[object, ...] = ()  # of the results, when this view was made
    index: TokenIndex | None = None

    @property
    def is_running(self) -> bool:
        return self.progress.state == "running"

    @property
    def model(self) -> str:
        return self.results.manifest.model if self.results else self.progress.model
