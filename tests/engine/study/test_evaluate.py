import json

import pytest
import torch

from glitchprober.engine.repair.paper import activation, finetune
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import EvaluationSettings
from tests.helpers import fail_at_write

REDUCED = ("--seeds", "2", "--sample-rate", "0.4", "--components", "8", "--block-size", "256")


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(finetune, "PAIRS", 24 * finetune.BATCH)
    monkeypatch.setattr("glitchprober.engine.repair.losses.WINDOWS", 2)


def test_a_reduced_evaluation_agrees_with_real_runs_and_resumes(cli, copier, monkeypatch, home):
    command = ("evaluate", copier.folder, *REDUCED)
    with monkeypatch.context() as patch:
        fail_at_write(patch, 70)
        assert cli(*command).code == 3
    tables = (report := cli.json(*command))["tables"]
    failures = tables["model"][0]["failed"]
    by_name = {row["strategy"]: row for row in tables["detection"]}
    assert [by_name[name]["true_positive"] for name in ("full", "exhaustive")] == [failures] * 2
    assert by_name["random"]["seeds"] == 100 and 0.3 < by_name["random"]["recall"] < 0.55
    assert by_name["random"]["precision"] < 0.3 and by_name["hunter"]["precision"] == 1
    assert by_name["paper, without the sample's failures"]["recall"] < by_name["paper"]["recall"]
    assert all(row["seconds"] > 0 < row["peak_memory"] for row in tables["detection"])
    assert (len(tables["features"]), len(tables["repair"])) == (28, 5)
    assert [row["failed"] for row in tables["exhaustive_tasks"]] == [failures, None, None]

    # The ablations work on stored labels. A real scan with the same settings finds the same.
    real = [
        cli.json("scan", copier.folder, *REDUCED[2:], "--strategy", "paper", "--seed", seed)[
            "counts"
        ]
        for seed in (0, 1)
    ]
    found = [counts["glitch"] + counts["fragile"] for counts in real]
    assert tables["parts"][0]["true_positive"] == pytest.approx(found[0], abs=1)
    assert by_name["paper"]["true_positive"] == pytest.approx(sum(found) / 2, abs=1)

    monkeypatch.setattr(Run, "write", None)  # nothing is computed again
    printed = cli(*command)
    assert (printed.code, printed.out.count("\nTable")) == (0, 6), printed.err
    assert len(list(Run(home / report["run"]).figures.glob("*.png"))) == 2


@pytest.mark.parametrize("strategy", ["random", "hunter", "magikarp"])
def test_a_baseline_tests_some_tokens_and_resumes_to_the_same(
    cli, copier, monkeypatch, _finished_run, strategy
):
    monkeypatch.setattr("glitchprober.engine.detect.baselines.hunter.RESOLUTION", 3)
    command = ("scan", copier.folder, "--strategy", strategy, "--block-size", "8")
    with monkeypatch.context() as patch:
        fail_at_write(patch, 2)
        assert cli(*command).code == 3
    resumed, truth = cli.rows(cli.json(*command)["run"]), cli.rows(_finished_run)
    assert resumed == cli.rows(cli.json(*command, "--fresh")["run"])
    tested = [row["id"] for row in resumed if row["failed"] is not None]
    assert 0 < len(tested) < Results(Run(_finished_run)).tested.sum()
    assert all(resumed[token]["verdict"] == truth[token]["verdict"] for token in tested)
    assert strategy != "magikarp" or set(copier.untrained) <= set(tested)


def test_fine_tuning_acts_as_peft_does_and_resumes(cli, copier, finished_run, monkeypatch):
    twins, make = [], finetune.FinetuneMethod._trainable_twin
    monkeypatch.setattr(
        finetune.FinetuneMethod,
        "_trainable_twin",
        lambda self: twins.append((self, make(self))) or twins[-1][1],
    )
    with monkeypatch.context() as patch:
        fail_at_write(patch, 1)
        assert cli("fix", finished_run, "--method", "finetune").code == 3
    cli.json("resume", finished_run)
    method, twin = twins[-1]
    ids, patch = torch.arange(20, device=method.model.device)[None], method.patch([])
    plain = method.model.module(ids).logits
    with patch.applied(ids > 0, 1):
        tuned = method.model.module(ids).logits
    torch.testing.assert_close(tuned, twin(ids).logits, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(tuned, plain, atol=1e-2)

    method.fix.run.remove(method.fix.file("lora"))
    for _ in method.prepare(method.fix.read_plan().tokens):  # unbroken this time
        pass
    torch.testing.assert_close(tuned, twins[-1][1](ids).logits, atol=1e-3, rtol=1e-3)


def test_the_real_harness_scores_a_local_task(cli, copier, tmp_path, monkeypatch):
    monkeypatch.setitem(activation.GRID, "b2", (4,))  # or no change at all would be as good as any
    head = cli.json("scan", copier.folder, *REDUCED[2:])["probe"]["head_text"]
    words = [copier.tokenizer.decode([token]) for token in copier.fragile[:20]]
    lines = (json.dumps({"prompt": f"{head}{word}]:[", "word": word}) for word in words)
    (tmp_path / "words.jsonl").write_text("\n".join(lines))
    (tmp_path / "copying.yaml").write_text(
        f"task: copying\ndataset_path: json\ntest_split: test\noutput_type: loglikelihood\n"
        f"dataset_kwargs: {{data_files: {{test: {tmp_path}/words.jsonl}}, cache_dir: {tmp_path}}}\n"
        "doc_to_text: prompt\ndoc_to_target: word\ntarget_delimiter: ''\n"
        "metric_list: [{metric: perplexity}]\n"
    )
    command = ("evaluate", copier.folder, *REDUCED, "--tables", "8", "--task-folder", tmp_path)
    [row] = cli.json(*command, "--tasks", "copying", "--tokens", "failed")["tables"]["skills"]
    assert row["embedding"] < row["original"] != row["finetune"]
    assert row["activation, always on"] != pytest.approx(row["original"], rel=1e-3)
    assert "--run-model-code" in cli.refusal(*command)


def test_pass_at_5_is_the_harnesss_humaneval_with_five_samples(monkeypatch):
    from glitchprober.engine.study import tasks

    seen = {}
    monkeypatch.setattr("evaluate.load", lambda _: type("Metric", (), {"compute": dict}))
    monkeypatch.setattr(
        "lm_eval.api.task.ConfigurableTask.__init__",
        lambda self, config: seen.update(config) or 1 / 0,
    )
    with (
        tasks.task_manager(EvaluationSettings(tasks="humaneval_5")) as manager,
        pytest.raises(ZeroDivisionError),
    ):
        manager.load(["humaneval_5"])
    assert (seen["repeats"], seen["unsafe_code"], seen["metric_list"][0]["k"]) == (5, True, [5])
    assert seen["metric_list"][0]["metric"].__name__ == "pass_at_k"
