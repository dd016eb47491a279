"""The gate, against training that is made to go wrong."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glitchprober.engine.repair.embedding.gate import DRIFT_LIMIT, refusal
from glitchprober.engine.repair.embedding.input_rows import InputTraining
from glitchprober.engine.repair.embedding.output_rows import OutputFit
from glitchprober.engine.runs.scorecards import Measures, TokenScore

pytestmark = pytest.mark.usefixtures("small_scorecard")

SHARES = st.floats(0, 1)
FINITE = st.builds(Measures, distance=st.floats(0, 10), copied=SHARES, intrusion=SHARES)


@given(FINITE, FINITE, st.booleans())
def test_no_token_is_kept_further_from_its_teacher(before, after, is_broken):
    score = TokenScore(id=0, teacher="spelling", before=before, after=after)
    assert refusal(score, is_broken) or after.distance <= max(before.distance, DRIFT_LIMIT)


@given(FINITE, st.sampled_from(["distance", "intrusion"]))
def test_what_could_not_be_measured_does_not_pass(before, field):
    after = Measures(**{"distance": 0, "copied": 1, "intrusion": 0, field: math.nan})
    assert refusal(TokenScore(id=0, teacher="spelling", before=before, after=after), True)


def test_a_working_token_that_would_drift_is_left_alone(cli, finished_run, monkeypatch):
    def turn_around(training, *_):
        yield
        return -5 * training._layer.model.embeddings[training._tokens]

    monkeypatch.setattr(InputTraining, "train", turn_around)
    token = next(row["id"] for row in cli.rows(finished_run) if row["verdict"] == "fragile")
    answer = cli.json("try", finished_run, "--id", token)
    assert answer["left_alone"][str(token)].startswith("harm")
    assert (answer["patched"], answer["fixed"]) == ([], answer["original"])


def test_an_output_row_that_would_intrude_is_left_alone(cli, copier, finished_run, monkeypatch):
    monkeypatch.setattr(OutputFit, "fit", lambda fit, _, guess, __: guess + 50 * fit._lift)
    card = cli.json("fix", finished_run, "--ids", copier.untrained[5])
    assert [entry["reason"].partition(":")[0] for entry in card["left_alone"]] == ["intrusion"]
