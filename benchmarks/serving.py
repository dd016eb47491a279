"""GGUF files and `--server`, against llama.cpp's own replies. It needs llama.cpp's programs.

.venv/bin/python -m benchmarks.serving [agreement] [planted] [--tokens 2000]
"""

import argparse
import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.commands import json_of, measure
from benchmarks.planted import Fault, Planter
from tests.helpers import SMOL
from tests.llama_cpp import LlamaServer, convert, quantize
from tests.reference import Reference, repeats

SLOTS = 32
FEW_SLOTS = ("--parallel", 4, "--ctx-size", 2048)
SERVER_OPTIONS = ("--parallel", SLOTS, "--ctx-size", 256 * SLOTS, "--cache-ram", 0)


def rows_of(summary):
    return list(map(json.loads, measure("export", summary["run"]).out.splitlines()))


def bare_client(server, probe, ids, length=None, slots=SLOTS):
    """Its replies, and prompts a second once every slot has read the probe's beginning."""
    server.replies(probe, ids[-slots:], 1)
    batches = [ids[start : start + slots] for start in range(0, len(ids), slots)]
    began = time.perf_counter()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda batch: server.replies(probe, batch, length), batches))
    return [reply for batch in found for reply in batch], len(ids) / (time.perf_counter() - began)


def block_rate(summary, tokens):
    """Without the checks that come before the first block."""
    run = Path(summary["run"])
    ended = max(file.stat().st_mtime for file in run.glob("chunks/labels-*"))
    return tokens / (ended - (run / "manifest.json").stat().st_mtime)


def agreement(folder, count):
    tokenizer, exact = AutoTokenizer.from_pretrained(SMOL), folder / "F16.gguf"
    convert(SMOL, exact, pre="smollm")
    chosen = "--ids", ",".join(map(str, random.Random(7).sample(range(len(tokenizer)), count)))
    for kind in ("F16", "Q8_0", "Q4_K_M"):
        path = exact if kind == "F16" else quantize(exact, folder / f"{kind}.gguf", kind)
        scans = {"file": json_of("scan", path, *chosen)}
        ids = [row["id"] for row in rows_of(scans["file"]) if row["failed"] is not None]
        with LlamaServer(path, *SERVER_OPTIONS) as server:
            probe = scans["file"]["probe"]
            starts, first = bare_client(server, probe, ids, 1)
            _, whole = bare_client(server, probe, ids[:128])
            replies = dict(zip(ids, starts, strict=True))  # a token's own id is a pass
            others = [token for token in ids if replies[token] != [token]]
            replies |= zip(others, server.replies(probe, others), strict=True)
            scans["server"] = json_of("scan", path, "--server", server.url, *chosen)
        texts = tokenizer.batch_decode([[token] for token in ids] + list(replies.values()))
        failed = [not repeats("starts", *pair) for pair in zip(texts, texts[len(ids) :])]  # noqa: B905
        print(f"{kind}: llama.cpp fails {sum(failed)} of {len(ids):,} tokens")
        print(f"  bare client: {whole:.1f} a second; asked for one token, {first:.1f}")
        for name, summary in scans.items():
            rows = rows_of(summary)
            same = sum(rows[t]["failed"] == theirs for t, theirs in zip(ids, failed, strict=True))
            print(
                f"  {name}: {same / len(ids):.2%} agree; {block_rate(summary, len(ids)):.1f} a "
                f"second, {len(ids) / summary['seconds']['scan']:.1f} with the checks; "
                f"{summary['counts']}",
                flush=True,
            )
    compared = measure("compare", exact, path, "--tokens", "failed", codes=(0, 1))
    print(compared.out.decode())


def planted(folder):
    """SmolLM2's width suits no K-quant, so the repair is of gpt2, whose Q4_K_M has Q6_K rows."""
    for name, pre in ((SMOL, "smollm"), ("openai-community/gpt2", "gpt-2")):
        planter = Planter(name, seed=101)
        planter.plant([Fault("both", damage) for damage in ("mean", "zero") * 3])
        planter.save(saved := folder / pre)
        path = quantize(convert(saved, saved / "f16.gguf", pre=pre), saved / "q4.gguf", "Q4_K_M")
        ids, fixed = list(planter.faults), saved / "fixed.gguf"
        chosen = "--ids", ",".join(map(str, ids))
        summary = json_of("scan", path, *chosen)
        card = json_of("fix", path, *chosen, "--save", fixed)
        print(f"{name}: {summary['causes']}, {len(card['patched'])} patched")
        for file in (path, fixed):
            with LlamaServer(file, *FEW_SLOTS) as server:
                replies = server.replies(summary["probe"], ids, 1)
            repeated = sum(reply == [token] for token, reply in zip(ids, replies, strict=True))
            print(f"  {file.name}: llama.cpp repeats {repeated} of {len(ids)}")
    intruder(folder / "intruder")


def intruder(folder):
    planter = Planter(SMOL, seed=101, untie=True)
    [token], outputs = planter.healthy_tokens(1), planter.matrices["output"]
    prompt = planter.tokenizer("The bridge was closed on Monday after", return_tensors="pt")
    state = planter.model.model(**prompt).last_hidden_state[0, 1:].mean(0)
    outputs[token] = 40 * state / state.square().sum()
    planter.save(folder)
    path = convert(folder, folder / "model.gguf", "Q8_0", pre="smollm")
    scans = {"file": json_of("scan", path, "--ids", "300")}
    listed, biases = (
        json.loads(measure("export", path, "--format", name).out)
        for name in ("suppress-tokens", "logit-bias")
    )
    with LlamaServer(path, *FEW_SLOTS) as server, torch.no_grad():
        scans["server"] = json_of("scan", path, "--server", server.url, "--ids", "300-340")
        generate, ids = Reference(folder).model.generate, prompt.input_ids.tolist()
        for ban, bias in ((None, {}), (listed, biases)):
            ours = generate(**prompt, max_new_tokens=20, suppress_tokens=ban)[0].tolist()
            theirs = server.complete(ids, 20, logit_bias=bias)[0]["tokens"]
            counts = ours.count(token), theirs.count(token)
            print(f"intruder in 20 tokens of transformers and llama.cpp, {bool(ban)=}: {counts}")
    for name, summary in scans.items():
        found = [f["ids"] == [token] for f in summary["findings"] if f["kind"] == "intrusive-token"]
        print(f"  named by the scan of the {name}: {found}, {summary['counts']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["agreement", "planted"])
    parser.add_argument("--tokens", type=int, default=2000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("GLITCHPROBER_HOME", folder)
        if "agreement" in arguments.parts:
            agreement(Path(folder), arguments.tokens)
        if "planted" in arguments.parts:
            planted(Path(folder))


if __name__ == "__main__":
    main()
