"""A model in memory is judged as it is, and comes back as it was."""

import copy
import random
import signal

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import glitchprober
from glitchprober.engine.detect.scan import Scan
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.source import InMemory
from glitchprober.engine.repair.saving.in_place import write_rows
from glitchprober.engine.runs.fixes import Repair
from tests import tiny
from tests.helpers import wait_until

pytestmark = [
    pytest.mark.usefixtures("small_scorecard"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
SOME = range(300, 320)
LORA = {"r": 2, "target_modules": ["q_proj"], "lora_dropout": 0.5, "task_type": "CAUSAL_LM"}


@pytest.fixture
def model(copier):
    return AutoModelForCausalLM.from_pretrained(copier.folder, attention_dropout=0.5).train()


@pytest.fixture
def woman(copier):
    return copier.tokenizer.encode(" woman")[0]


def state_of(model):
    layers = [
        (name, id(layer), layer.training, sorted(vars(layer)), *map(len, hooks_of(layer)))
        for name, layer in model.named_modules()
    ]
    tensors = [
        (name, t.data_ptr(), t.stride(), t.requires_grad, t.grad, t.detach().numpy().tobytes())
        for name, t in [*model.named_parameters(), *model.named_buffers()]
    ]
    randomness = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
    config = model.config.to_dict(), model.config._attn_implementation
    return layers, tensors, config, randomness[:2], randomness[2].tolist()


def hooks_of(layer):
    return layer._forward_hooks, layer._forward_pre_hooks


def broken(result):
    return {token.id: token.cause for token in result.tokens()}


def test_a_scan_in_memory_equals_that_of_the_folder_and_changes_nothing(copier, model):
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    before, ids = state_of(model), [*copier.untrained, *SOME]
    with torch.inference_mode():
        result = glitchprober.scan(model, tokenizer=copier.tokenizer, ids=ids)
    assert state_of(model) == before
    loaded = glitchprober.scan(copier.folder, ids=ids)
    assert (result.counts, broken(result)) == (loaded.counts, broken(loaded))
    assert glitchprober.scan(model, copier.tokenizer, ids=ids).run == result.run


def test_a_changed_row_makes_a_new_run_and_a_non_finite_one_stays(copier, model, woman):
    first = glitchprober.scan(model, copier.tokenizer, ids=[woman, *SOME])
    model.lm_head.weight.data[woman, 0] = torch.nan
    before = state_of(model)
    second = glitchprober.scan(model, copier.tokenizer, ids=[woman, *SOME])
    assert (broken(first), broken(second)) == ({}, {woman: "non-finite"})
    assert state_of(model) == before
    with pytest.raises(glitchprober.InputError, match="has changed"):
        glitchprober.fix(first, as_={woman: " man"})


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": ...}]
)
def test_an_adapters_own_rows_are_judged(copier, model, woman, options):
    options = {name: [woman] if value is ... else value for name, value in options.items()}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**LORA, **options))
    for name, weight in adapted.named_parameters():
        if weight.requires_grad and "embed_tokens" in name:
            weight.data[woman if len(weight) > 1 else 0] = 0
    before = state_of(adapted)
    assert list(broken(glitchprober.scan(adapted, copier.tokenizer, ids=[woman, *SOME]))) == [woman]
    assert state_of(adapted) == before
    with adapted.disable_adapter():
        assert not broken(glitchprober.scan(adapted, copier.tokenizer, ids=[woman, *SOME]))
    with pytest.raises(glitchprober.InputError, match="before you add the adapter"):
        glitchprober.fix(adapted, copier.tokenizer)


def test_ctrl_c_gives_the_model_back_and_the_scan_resumes(copier, model, monkeypatch, cli):
    before, steps = state_of(model), Scan.steps
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

    def interrupted(self, workers):
        signal.raise_signal(signal.SIGINT)
        wait_until(lambda: self._reporter.is_stopping)
        yield from steps(self, workers)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scan, "steps", interrupted)
        glitchprober.scan(model, copier.tokenizer, ids=SOME)
    assert state_of(model) == before
    [run] = cli.json("runs")
    assert run["state"] == "interrupted" and "in memory" in cli.refusal("resume")
    assert str(glitchprober.scan(model, copier.tokenizer, ids=SOME).run) == run["run"]


@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_fix_changes_only_the_broken_rows(copier, model, woman, with_adapter):
    model.get_input_embeddings().weight.data[woman] = 0
    given = peft.get_peft_model(model, peft.LoraConfig(**LORA)) if with_adapter else model
    before, weights = state_of(given), copy.deepcopy(model.state_dict())
    with torch.no_grad():
        assert glitchprober.fix(given, copier.tokenizer, ids=[woman]).patched == [woman]
    after = state_of(given)
    assert (after[0], after[2:]) == (before[0], before[2:])
    for name, weight in model.state_dict().items():
        changed = (weight != weights[name]).nonzero()[:, 0].unique().tolist()
        assert changed == [woman] if "embed_tokens" in name else set(changed) <= {woman}


def test_a_tied_model_parts_its_matrices_for_good(tokenizer, tmp_path):
    model = tiny.random_model(tmp_path, tokenizer, tie_word_embeddings=True)
    repair = Repair(70, row=np.ones(64, "float32"), output_row=np.zeros(64, "float32"))
    write_rows(InMemory(model, tokenizer), [repair], Reporter())
    model.resize_token_embeddings(800, mean_resizing=False)
    model.tie_weights()
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (saved.model.embed_tokens.weight[70].sum(), saved.lm_head.weight[70].sum()) == (64, 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, _: glitchprober.scan(model), "needs its tokenizer"),
        (lambda model, t: glitchprober.scan(model.model, t), "not a causal language model"),
        (lambda model, t: glitchprober.scan(t, model), "not a causal language model"),
        (lambda model, t: glitchprober.scan(model.to("meta"), t), "offloaded"),
        (lambda model, t: glitchprober.scan(model, t, dtype="float16"), "Leave out dtype"),
        (lambda model, t: glitchprober.fix(model, t, save="x"), "save_pretrained"),
        (lambda model, t: glitchprober.fix(model, t, method="split"), "embedding method"),
    ],
)
def test_what_cannot_be_done_in_memory_is_refused(copier, model, call, cause):
    with pytest.raises(glitchprober.InputError, match=cause):
        call(model, copier.tokenizer)
