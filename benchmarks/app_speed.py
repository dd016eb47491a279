"""Times the vocabulary pane at 256,000 rows, made by repeating a finished run's tokens.

.venv/bin/python -m benchmarks.app_speed RUN
"""

import asyncio
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from textual import events

from engine.runs.catalog import find_run
from engine.runs.folder import Run, chunk, pack
from engine.runs.manifest import Block
from engine.runs.results import Results
from gp_tui.app import GlitchProberApp
from gp_tui.session import Request, Session
from gp_tui.widgets.token_table import TokenTable

ROWS = 256_000
KEYS = {
    "move": ["down", "pagedown", "end", "up"],
    "filter": ["f"] * 9,
    "sort": ["s"] * 4,
    "search": ["slash", *"ingl"],
}


def enlarge(source, folder):
    picks, old = np.resize(np.flatnonzero(source.tested), ROWS), source.vocabulary
    arrays = {n: getattr(old, n)[picks] for n in ("unreachable", "indicator", "looks_untrained")}
    texts = [f"{old.texts[token]}{row // len(old) or ''}" for row, token in enumerate(picks)]
    blocks = [Block(stage="screen", ids=ids.tolist()) for ids in np.split(np.arange(ROWS), 32)]
    changes = {"rows": ROWS, "untestable": 0, "blocks": blocks, "hook_points": []}
    run = Run(folder)
    run.create(
        source.manifest.model_copy(update=changes), replace(old, texts=texts, reasons={}, **arrays)
    )
    for number, block in enumerate(blocks):
        replies = pack([source.replies[token] for token in picks[block.ids]])
        verdicts = source.verdicts[picks[block.ids]]
        run.write(chunk("labels", number), ids=block.ids, verdicts=verdicts, replies=replies)


async def measure(folder):
    app, started = GlitchProberApp(Session(), Request(str(folder))), time.perf_counter()
    async with app.run_test(size=(120, 40)) as pilot:
        while len(app.query_one(TokenTable).ids) < ROWS:
            await asyncio.sleep(0.01)
        print(f"open: {time.perf_counter() - started:.2f} s")
        for name, keys in KEYS.items():
            spent = []
            for key in keys:
                await pilot.pause(0.2)
                started = time.process_time()  # all that the key causes, with the redraw
                app.post_message(events.Key(key, key if len(key) == 1 else None))
                await asyncio.sleep(0.5)
                spent.append(time.process_time() - started)
            print(f"{name}: at most {1000 * max(spent):.0f} ms of processor time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        enlarge(Results(find_run(sys.argv[1])), Path(temporary))
        asyncio.run(measure(temporary))
