import numpy as np
import pytest

from engine.repair.treatment import Result, held_attempt, treat
from engine.runs.fixes import Repair


@pytest.mark.parametrize(
    ("shares", "kept"),
    [([1], 0), ([0.1], None), ([0.5, 0.9], 1), ([0.9, 0.5], 0), ([0.9, 1], 1), ([0.5, 0.5], None)],
)
def test_a_partial_patch_is_trained_once_more_and_the_better_stays(shares, kept):
    treatment, rows = treat([held_attempt(7, False)]), [np.zeros(2), np.ones(2)]
    attempt = next(treatment)
    with pytest.raises(StopIteration) as end:
        for number, share in enumerate(shares):
            assert attempt.start is (rows[0] if number else None)
            repair = Repair(7, row=rows[number]) if share > 0.8 else Repair(7, "no help")
            attempt = treatment.send(Result(repair, rows[number], (share,)))
    assert number == len(shares) - 1
    assert end.value.value.row is (None if kept is None else rows[kept])


@pytest.mark.parametrize(("room", "freedom"), [(0.01, 0.7), (1.25, 1.25), (50, 2)])
def test_a_second_round_gets_the_freedom_that_the_first_left(room, freedom):
    treatment = treat([held_attempt(7, False)])
    assert next(treatment).freedom == 1
    assert (
        treatment.send(Result(Repair(7, "no help"), np.zeros(2), (0.5,), room)).freedom == freedom
    )
