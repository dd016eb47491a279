import json
from pathlib import Path

import pytest
import torch

from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from tests.helpers import EMBEDDINGS, change_weights
from tests.reference import Reference


def compare(cli, *arguments):
    result = cli("compare", *arguments, "--json")
    found = json.loads(result.out)
    assert result.code == bool(found["new"])
    return found


def ids(tokens):
    return sorted(token["id"] for token in tokens)


def test_a_fine_tune_that_breaks_a_token(cli, copier, own_copier, finished_run):
    [token] = copier.tokenizer.encode(" people")
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][token].zero_())
    later = cli.json("scan", own_copier, "--ids", "0-" + str(copier.untrained[3]))["run"]
    found = compare(cli, finished_run, later)
    assert (ids(found["new"]), found["gone"]) == ([token], [])
    assert ids(found["unchanged"]) == copier.untrained[:4]
    back = compare(cli, later, finished_run)
    assert (ids(back["gone"]), ids(back["only_second"])) == ([token], copier.untrained[4:])
    assert 'New (broken): " people"' in cli("compare", finished_run, later).out


def test_tokens_are_matched_by_their_bytes(cli, copier, own_copier, finished_run):
    one, other = copier.fragile[-1], copier.tokenizer.encode(" people")[0]
    stored = json.loads((own_copier / "tokenizer.json").read_text())
    pieces = copier.tokenizer.convert_ids_to_tokens([one, other])
    stored["model"]["vocab"] |= dict(zip(pieces, (other, one), strict=True))
    # No text yields the token any more, and it is the same token still.
    merges = stored["model"]["merges"]
    stored["model"]["merges"] = [pair for pair in merges if "".join(pair) != pieces[0]]
    assert len(stored["model"]["merges"]) < len(merges)
    (own_copier / "tokenizer.json").write_text(json.dumps(stored))

    def swap(weights):
        for name in (EMBEDDINGS, "lm_head.weight"):
            weights[name][[one, other]] = weights[name][[other, one]]

    change_weights(own_copier, swap)
    found = compare(cli, finished_run, cli.json("scan", own_copier)["run"], "--tokens", "failed")
    assert (found["same_vocabulary"], found["new"], found["gone"]) == (False, [], [])
    assert (one, other) in [(token["first_id"], token["id"]) for token in found["unchanged"]]


def test_a_near_tie_is_listed_apart(cli, copier, own_copier, finished_run):
    """Two models whose only difference is which of two equal logits is a hair higher."""
    [token] = copier.tokenizer.encode(" people")
    runs = []
    for factor in (1 - 1e-5, 1 + 1e-5):

        def add_rival(weights, factor=factor):
            weights["lm_head.weight"][-1] = weights["lm_head.weight"][token] * factor

        change_weights(own_copier, add_rival)
        runs.append(cli.json("scan", own_copier, "--ids", token)["run"])
    found = compare(cli, *runs, "--tokens", "glitch")
    assert (ids(found["near_ties"]), found["new"]) == ([token], [])
    assert "only 1 of their" in cli.refusal("compare", finished_run, runs[1])
    found = compare(cli, finished_run, runs[1], "--tokens", "glitch", "--allow-partial")
    assert ids(found["new"]) == [token]


def test_leads_are_the_stock_models(copier, finished_run):
    results, [token] = Results(Run(finished_run)), copier.tokenizer.encode(" people")
    probe = results.manifest.probe
    prompt = torch.tensor([[*probe.head_ids, token, *probe.tail_ids]])
    best, second = Reference(copier.folder).model(prompt).logits[0, -1].topk(2).values.tolist()
    assert results.leads[token, 0] == pytest.approx(best - second, abs=0.02)


def test_other_probes_are_named_and_nothing_in_common_is_refused(cli, copier):
    first = cli.json("scan", copier.folder, "--ids", "70")["run"]
    second = cli.json("scan", copier.folder, "--ids", "70-71", "--probe", "copy")["run"]
    assert "The probes differ" in cli("compare", first, second).out
    third = cli.json("scan", copier.folder, "--ids", "72")["run"]
    assert "no token in common" in cli.refusal("compare", first, third)


def test_a_flag_that_sits_on_a_threshold_is_not_news(cli, own_copier):
    """The marker's row is just short enough to look untrained, and then 2% longer."""
    runs = []
    for share in (0.495, 0.505):
        indicator = Run(Path(cli.json("scan", own_copier, "--ids", 70)["run"])).vocabulary.indicator
        change_weights(
            own_copier, lambda w, f=share / float(indicator[1]): w[EMBEDDINGS][1].mul_(f)
        )
        runs.append(cli.json("scan", own_copier, "--ids", 70)["run"])
    found = compare(cli, *runs)
    assert (ids(found["near_ties"]), found["gone"]) == ([1], [])
