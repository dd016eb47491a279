"""The callback, in real short trainings of the tiny model."""

import datasets
import peft
import pytest
import torch
import transformers

import glitchprober
from tests.helpers import EMBEDDINGS, change_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = ["the way of the people<|end|>", "a woman and a man<|end|>"] * 4


class Recorder(transformers.TrainerCallback):
    """Stands where a reporter such as TensorBoard's does."""

    def __init__(self):
        self.logs = {}

    def on_log(self, args, state, control, logs=None, **_):
        self.logs |= logs


@pytest.fixture
def train(own_copier, tmp_path):
    def run(*callbacks, pad="<|turn|>", lora=None, **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(own_copier, pad_token=pad)
        model = transformers.AutoModelForCausalLM.from_pretrained(own_copier, attention_dropout=0.2)
        if lora is not None:
            torch.manual_seed(0)
            config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", **lora)
            model = peft.get_peft_model(model, config)
        usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(
            tmp_path / "out", use_cpu=True, disable_tqdm=True, **usual | options
        )
        transformers.Trainer(
            model,
            arguments,
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            datasets.Dataset.from_dict(dict(tokenizer(TEXTS))),
            processing_class=tokenizer,
            callbacks=list(callbacks),
        ).train()
        return model

    return run


@pytest.mark.parametrize("options", [{}, {"lora": {}}, {"bf16": True}], ids=str)
def test_training_goes_exactly_as_without_it_and_each_save_is_logged(train, options):
    recorder = Recorder()
    watched, plain = train(recorder, glitchprober.TrainerCallback(), **options), train(**options)
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))
    assert recorder.logs["glitchprober/stops"] == 0  # the tiny model never does
    assert recorder.logs.get("glitchprober/drifted_rows") == (None if "lora" in options else 0)


def test_a_collator_that_masks_the_stop_token_stops_training_before_it_begins(train, tmp_path):
    with pytest.raises(glitchprober.FindingsError) as stopped:
        train(glitchprober.TrainerCallback(), pad="<|end|>")
    assert [finding.kind for finding in stopped.value.findings] == ["stop-token-masked"]
    assert not any((tmp_path / "out").glob("checkpoint*"))


def test_a_broken_token_in_the_data_is_an_error_unless_its_row_is_trained(train, wiped_token):
    with pytest.raises(glitchprober.FindingsError, match=rf"fix\(model.*=\[{wiped_token}\]"):
        train(glitchprober.TrainerCallback(), lora={})
    train(glitchprober.TrainerCallback(), lora={"trainable_token_indices": [wiped_token]})
    train(glitchprober.TrainerCallback(allow=" woman"), lora={})


def test_a_row_that_drifts_in_training_is_logged(train, copier):
    [token], recorder = copier.tokenizer.encode(" money"), Recorder()

    class Damage(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.data[token] *= 0.8

    train(Damage(), recorder, callback := glitchprober.TrainerCallback())
    assert recorder.logs["glitchprober/drifted_rows"] == 1
    assert [f.ids for f in callback.findings if f.kind == "drifted-tokens"] == [[token]]


def test_a_model_that_cannot_be_judged_is_not_trained(train, own_copier):
    (own_copier / "chat_template.jinja").unlink()
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS].zero_())
    with pytest.raises(glitchprober.InputError, match="control check failed"):
        train(glitchprober.TrainerCallback())
