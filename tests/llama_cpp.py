"""Writes GGUF files as llama.cpp's converter does, and runs llama.cpp's own programs on them."""

import json
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.request

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import wait_until

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama.cpp is not installed: see .ci/run"
)
ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def convert(folder, path, kind="F16", pre="gpt-2", metadata=None, tensors=None):
    """`metadata` and `tensors` are added, or replace what the model has."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture)
    fields = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    fields |= _vocabulary(AutoTokenizer.from_pretrained(folder), config.vocab_size, pre)
    for key, value in (fields | (metadata or {})).items():
        if isinstance(value, int) and not isinstance(value, bool):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in (dict(_tensors(model, architecture)) | (tensors or {})).items():
        is_exact = weight.ndim == 1 or re.search("gate_inp|position", name)
        stored = gguf.GGMLQuantizationType["F32" if is_exact else kind]
        data = gguf.quantize(weight.detach().contiguous().numpy(), stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _settings(config):
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        inner = 4 * config.hidden_size
        return settings | {"feed_forward_length": inner, "attention.layer_norm_epsilon": 1e-5}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    optional = {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "attention.sliding_window": "sliding_window",
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
    }
    return (
        settings
        | {key: getattr(config, name, None) for key, name in optional.items()}
        | dict.fromkeys(["attention.key_length", "attention.value_length"], head)
        | {
            "rope.dimension_count": head,
            "rope.freq_base": float(rope["rope_theta"]),
            "feed_forward_length": config.intermediate_size,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        }
    )


def _vocabulary(tokenizer, rows, pre):
    types, added = gguf.TokenType, tokenizer.added_tokens_decoder
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [types.NORMAL] * len(tokens) + [types.UNUSED] * (rows - len(tokens))
    for index, token in added.items():
        kinds[index] = types.CONTROL if token.special else types.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens + [f"[PAD{index}]" for index in range(len(tokens), rows)],
        "token_type": list(map(int, kinds)),
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": tokenizer.bos_token_id or tokenizer.eos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return named | {"tokenizer.chat_template": tokenizer.chat_template}


def _tensors(model, architecture):
    config = model.config
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if ".experts." in key:
            parts = ["gate", "up"] if "gate_up" in key else ["down"]
            for part, half in zip(parts, weight.chunk(len(parts), 1), strict=True):
                yield f"blk.{key.split('.')[2]}.ffn_{part}_exps.weight", half
            continue
        if architecture == "llama" and re.search("[qk]_proj", key):
            heads = config.num_attention_heads if "q_proj" in key else config.num_key_value_heads
            weight = weight.view(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and key.endswith("norm.weight"):
            weight = weight + 1
        if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", key):
            weight = weight.T
        yield names.get_name(key, (".weight", ".bias")), weight


def quantize(source, path, kind, *options):
    subprocess.run(
        ["llama-quantize", *options, source, path, kind], check=True, capture_output=True
    )
    return path


class LlamaServer:
    """On a free loopback port, which it keeps when it is started again."""

    def __init__(self, path, *options):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self._port = free.getsockname()[1]
        self.url, self.path, self._options = f"http://127.0.0.1:{self._port}", path, options

    def start(self):
        address = ["--host", "127.0.0.1", "--port", self._port]
        options = self._options or ["--threads", 1, "--parallel", 4, "--ctx-size", 2048]
        command = ["llama-server", "--model", self.path, "--no-warmup", *address, *options]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(list(map(str, command)), **quiet)
        wait_until(self._is_ready)
        return self

    def kill(self, *_):
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, kill

    def _is_ready(self):
        assert self._process.poll() is None, "llama.cpp refuses the file"
        try:
            return self.post("/health", None)
        except (urllib.error.URLError, ConnectionError):
            return False

    def post(self, path, body):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def complete(self, prompts, length, **fields):
        body = {"prompt": prompts, "n_predict": length, "temperature": 0, "return_tokens": True}
        # Its usual parser of replies fails on bytes that are not UTF-8. This one reads nothing.
        parser = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
        answers = self.post("/completion", body | {"chat_parser": parser} | fields)
        return answers if isinstance(answers, list) else [answers]

    def replies(self, probe, ids, length=None, **fields):
        """The ids that it writes, without the one that it stops on."""
        prompts = [[*probe["head_ids"], token, *probe["tail_ids"]] for token in ids]
        answers = self.complete(prompts, length or probe["max_new_tokens"], **fields)
        return [a["tokens"][: -1 if a["stop_type"] == "eos" else None] for a in answers]
