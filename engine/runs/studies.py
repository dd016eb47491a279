"""What `study` and `evaluate` store in a run."""

from pydantic import BaseModel

from glitchprober.engine.runs.folder import Run

Row = dict[str, str | float | int | None]


class Histogram(BaseModel, frozen=True):
    """One head's attention weights, in equal bins from 0 to 1."""

    layer: int
    head: int
    failed: list[int]
    normal: list[int]


class Plane(BaseModel, frozen=True):
    """One layer's features, on their first two principal components."""

    layer: int
    failed: list[tuple[float, float]]
    normal: list[tuple[float, float]]


class Study(BaseModel, frozen=True):
    tokens: int  # of each group
    run_failures: int  # how many the run held then
    distances: dict[str, dict[int, float]]  # Wasserstein, by kind of feature and by layer
    chance: dict[str, dict[int, float]]  # the same between two random halves
    histogram: Histogram | None
    planes: dict[str, Plane]
    key_layers: list[int]  # the run's
    suggested_layers: list[int]
    config: dict[str, str | int]  # what a profile for this model would match


class Evaluation(BaseModel, frozen=True):
    model: str
    probe: str
    device: str
    tables: dict[str, list[Row]]


def read_study(run: Run) -> Study | None:
    return run.read_record("study", Study)


def read_evaluation(run: Run) -> Evaluation | None:
    return run.read_record("evaluation", Evaluation)
