"""Tokens a second through vLLM with prefix caching. It runs in an environment that has vLLM.

Standard input is JSON: model, dtype, prompts (ids), and the reply lengths to time.
"""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    task = json.load(sys.stdin)
    engine = LLM(task["model"], dtype=task["dtype"], enable_prefix_caching=True, max_model_len=512,
                 block_size=task["block_size"], enforce_eager=task["eager"])  # fmt: skip
    prompts, rates = [{"prompt_token_ids": ids} for ids in task["prompts"]], []
    engine.generate(prompts[:4], SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)
    for number, length in enumerate(task["lengths"]):
        batch, started = prompts[4 + number :: len(task["lengths"])], time.perf_counter()
        engine.generate(batch, SamplingParams(temperature=0, max_tokens=length), use_tqdm=False)
        rates.append(len(batch) / (time.perf_counter() - started))
    Path(sys.argv[1]).write_text(json.dumps(rates))
