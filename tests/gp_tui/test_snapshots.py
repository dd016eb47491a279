"""Each pane as it looks. After a deliberate change: pytest -n0 --snapshot-update"""

import asyncio
import time

import numpy as np
import pytest

from glitchprober.engine.jobs.progress import Exchange, Progress
from glitchprober.engine.records.diagnosis import Checkup
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.runs.fixes import Fix
from glitchprober.engine.runs.folder import Run, chunk, pack
from glitchprober.engine.runs.manifest import Block, Control, Manifest
from glitchprober.engine.runs.scorecards import (
    Harm,
    LeftAlone,
    Measures,
    PassRates,
    Scorecard,
    TokenScore,
)
from glitchprober.engine.runs.studies import Histogram, Plane, Study
from glitchprober.engine.settings import FixSettings, Settings
from glitchprober.gp_tui.app import GlitchProberApp
from glitchprober.gp_tui.session import Request, Session

# Wide, combining, right-to-left, markup, control and overlong text.
BAD = ["龍喚士", "\u0301e\u0301", " שלום", "مرحبا", "[/INST]", "\x1b[2J", "🙂x", "long" * 20]
TEXTS = [*BAD, *(f" word{number}" for number in range(52))]


@pytest.fixture
def run(home, monkeypatch):
    """Made up, so that it is the same on every machine."""
    monkeypatch.setattr(time, "localtime", time.gmtime)
    monkeypatch.setattr("glitchprober.gp_tui.panes.model.models_at_hand", lambda: ["maker/model"])
    monkeypatch.chdir(home.parent)
    ids, run = np.arange(len(TEXTS)), Run(home / "runs" / "model-echo")
    shared = {"head_ids": [], "tail_ids": [], "eos_ids": [], "max_new_tokens": 9, "match": "starts"}
    echo, copy = (
        Probe(name=n, head_text="[a]:[a]\n[", tail_text="]:[", **shared) for n in ("echo", "copy")
    )
    manifest = Manifest(
        created=0, model="maker/model", revision="", dtype="float32", forward="shared-head",
        settings=Settings(), probe=echo, confirmation=[copy], key_layers=[1], hook_points=["x"],
        controls=[Control(probe=n, passed=99, tested=100, fit=True) for n in ("echo", "copy")],
        checkup=Checkup(), notes=[], rows=len(ids), untestable=0,
        blocks=[Block(stage=s, ids=ids[n::2].tolist()) for n, s in enumerate(("sample", "screen"))],
    )  # fmt: skip
    run.create(manifest, Vocabulary(TEXTS, {}, ids == 5, ids / 30, ids < 4, ids < 4, {}, []))
    verdicts = (ids < 8).astype(np.int8) + (ids < 12)
    replies = [[["TEXT"], ["no", "TEXT"], ["no", "nor"]][verdict] for verdict in verdicts]
    for number, block in enumerate(manifest.blocks):
        said = pack([[r.replace("TEXT", TEXTS[t]) for r in replies[t]] for t in block.ids])
        causes = {t: "untrained" if t < 4 else "unspeakable" for t in block.ids if t < 8}
        diagnoses = [[t, {"cause": cause, "text_probability": 2e-5}] for t, cause in causes.items()]
        run.write(
            chunk("labels", number), ids=block.ids, verdicts=verdicts[block.ids], replies=said,
            probabilities=ids[block.ids] / 64, diagnoses=pack(diagnoses),
        )  # fmt: skip
        run.write(chunk("scores", number), ids=block.ids, extended=(10.5 - ids[block.ids]) / 5)
    plane = np.stack([ids, ids * 7 % 11], 1)[::2].astype(np.float32)
    about = pack({"feature_sets": ["extended"], "obstacle": None})
    run.write(
        "classifier", about=about, ids=ids[::2], plane=plane, explained=0.5 / (1 + ids[:9] ** 2)
    )
    recent = [Exchange(id=t, reply="no", passed=False) for t in range(8)]
    run.write_progress(Progress(state="finished", device="cpu, float32", recent=recent))

    before = Measures(distance=1.5, copied=0, intrusion=1e-9)
    after = Measures(distance=0.04, copied=0.93, intrusion=2e-6)
    harm = Harm(loss_ratio=1.0002, after_patch_nats=0.02, occurrences=90)
    rates = PassRates(
        probe="copy", before=0, after=1, normal=1, after_all=0.5, after_undertrained=1
    )
    card = Scorecard(
        method="embedding", created=0, settings=FixSettings(), patched=[0, 1, 2, 3], calibration=[],
        tokens=[TokenScore(id=n, teacher="spelling", before=before, after=after) for n in range(4)],
        left_alone=[LeftAlone(id=t, reason="harm: much") for t in range(4, 7)], held_out=[rates],
        repair_rate=0.5, normal_broken=0, harm=harm, harm_by_text={"prose": harm}, parameters={},
    )  # fmt: skip
    Fix(run, "embedding-0").write_scorecard(card)
    distances = {kind: {0: 0.1, 1: 0.7, 2: 0.4} for kind in ("attention", "gate", "data")}
    study = Study(
        tokens=12, run_failures=12, distances=distances, chance=distances, config={},
        histogram=Histogram(layer=1, head=0, failed=[90, 3, 9], normal=[99, 9, 0]),
        planes={"gate": Plane(layer=1, failed=plane[:9].tolist(), normal=plane[9:].tolist())},
        key_layers=[1], suggested_layers=[1],
    )  # fmt: skip
    run.write_record("study", study)
    return run


def app_on(run, key, theme="textual-dark", then_size=None):
    session = Session()
    session.open(run)
    app = GlitchProberApp(session, Request(""))
    app.theme = theme

    async def open_pane(pilot):
        while not app.view.results or not app.query_one("#runs").option_count:
            await asyncio.sleep(0.01)
        await pilot.press(key)
        if then_size:
            await pilot.resize_terminal(*then_size)
        await pilot.pause()

    return {"app": app, "run_before": open_pane}


@pytest.mark.parametrize("key", "012345678")
def test_pane(snap_compare, run, key):
    assert snap_compare(**app_on(run, key))


def test_light_and_resized_to_200_by_60(snap_compare, run):
    assert snap_compare(**app_on(run, "3", "textual-light", (200, 60)))


def test_no_color(snap_compare, run, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    assert snap_compare(**app_on(run, "4"))
