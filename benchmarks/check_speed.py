"""Times `check`, and the reading of `doctor`, beside the tokenizer's own batch encoding.

.venv/bin/python -m benchmarks.check_speed RUN TEXT_FILE [MEGABYTES...]
"""

import csv
import json
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import pyarrow
from pyarrow import parquet
from tokenizers import Tokenizer

from benchmarks.commands import measure
from glitchprober.engine.commands.run_lookup import find_run

VALUE, BATCH = 2000, 512  # characters, and values in one call of the tokenizer


def write_csv(path, values):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text"], *([value] for value in values)])


WRITERS = {
    "one-line.txt": lambda path, values: path.write_text("".join(values), "utf-8"),
    "one-line.json": lambda path, values: path.write_text(json.dumps([{"a": v} for v in values])),
    "a.jsonl": lambda path, values: path.write_text(
        "".join(json.dumps({"a": v}) + "\n" for v in values)
    ),
    "a.csv": write_csv,
    "a.parquet": lambda path, values: parquet.write_table(pyarrow.table({"a": values}), path),
}


def main(name, source, *sizes):
    run, text = find_run(name), Path(source).read_text("utf-8").replace("\n", " ")
    tokenizer = Tokenizer.from_file(str(run.tokenizer_folder / "tokenizer.json"))
    model = run.manifest.model
    started = time.perf_counter()
    measure("doctor", model)
    print(f"doctor: {time.perf_counter() - started:.1f} s the first time", flush=True)
    without_data = measure("doctor", model)  # as it finds its scan finished
    print(f"doctor: {without_data.seconds:.1f} s again, {without_data.peak / 1e6:.0f} MB")
    pieces = [text[start : start + VALUE] for start in range(0, len(text), VALUE)]
    for megabytes in map(int, sizes or (20, 200)):
        values = list(islice(cycle(pieces), megabytes * 1_000_000 // VALUE))
        started = time.perf_counter()
        for start in range(0, len(values), BATCH):
            tokenizer.encode_batch_fast(values[start : start + BATCH], add_special_tokens=False)
        alone = time.perf_counter() - started
        print(f"{megabytes} MB: encode_batch_fast {alone:.1f} s", flush=True)
        for kind, write in WRITERS.items():
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder, kind), values)
                done = measure("check", run.path, Path(folder, kind), codes=(0, 1))
                if kind == "a.jsonl":
                    measure("doctor", model, Path(folder, kind), codes=(0, 1))  # scans its suspects
                    doctor = measure("doctor", model, Path(folder, kind), codes=(0, 1))
                    reading = doctor.seconds - without_data.seconds
                    print(f"  doctor: {reading:.1f} s more, {doctor.peak / 1e6:.0f} MB")
            seconds, peak = done.seconds, done.peak
            print(
                f"  {kind}: {seconds:.1f} s, {alone / seconds:.0%}, {peak / 1e6:.0f} MB", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
