import asyncio
import dataclasses
import html
import re
import time
from contextlib import asynccontextmanager

import numpy as np
import pytest
from textual.widgets import Input, OptionList

from glitchprober.engine.detect.pace import Pace
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.app import GlitchProberApp
from glitchprober.gp_tui.dialogs import Dialog
from glitchprober.gp_tui.session import Request, Session
from glitchprober.gp_tui.token_index import TokenIndex
from glitchprober.gp_tui.widgets.token_table import TokenTable
from tests import tiny
from tests.helpers import fail_at_write

SMALL_BLOCKS = {"block_size": 64, "sample_rate": 0.4, "components": 8}


class Screen:
    """The app as a user sees it."""

    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.app.typed_ahead.join()

    def text(self):
        strips = self.app.screen._compositor.render_strips()
        return "\n".join(strip.text for strip in strips)

    async def shows(self, *parts):
        deadline = time.monotonic() + 60
        while not all(part in self.text() for part in parts):
            assert time.monotonic() < deadline, self.text()
            await asyncio.sleep(0.02)
        await self.pilot.pause()
        return self.text()

    async def enter(self, selector, text):
        field = self.app.screen.query_one(selector, Input)
        field.focus()
        field.value = text
        await self.pilot.pause()
        await self.press("enter")


@asynccontextmanager
async def opened(target="", typed=None, size=(80, 24)):
    session = Session()
    app = GlitchProberApp(session, Request(str(target), typed or {}))
    try:
        async with app.run_test(size=size) as pilot:
            yield Screen(app, pilot)
            app.workers.cancel_all()  # as a real exit does, before it takes the widgets down
    finally:
        session.stop()
        assert not session.job or session.job.wait(60)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("glitchprober.gp_tui.app.POLL_SECONDS", 0.1)


@pytest.fixture
def slow_blocks(monkeypatch):
    """So that a scan of one token a block outlasts the test."""
    finish = Pace.finish
    monkeypatch.setattr(Pace, "finish", lambda *arguments: (time.sleep(0.1), finish(*arguments)))


async def test_a_scan_from_the_name_field_fills_every_pane(copier):
    async with opened(typed=SMALL_BLOCKS) as screen:
        await screen.shows("SmolLM2-135M-Instruct", "Press Enter to scan")
        await screen.enter("#name", copier.folder)
        await screen.shows("finished", "is in trouble", "8 untrained")
        await screen.press("4")
        await screen.shows("FAIL")
        assert screen.app.query_one(TokenTable).token in copier.untrained
        await screen.press("1")
        await screen.shows("shared-head path", "echo 100%", "float32")
        await screen.press("2")
        await screen.shows("✓ Screening", "8 glitch", "pass")
        await screen.press("3")
        text = await screen.shows("true (outside sample)", "Confusion matrix", "8 components")
        assert re.search(r"the paper's( +[\d.]+%){6}", text)


@pytest.mark.parametrize("size", [(80, 24), (200, 60)])
async def test_every_pane_explains_itself_while_it_is_empty(size):
    hints = ("A scan asks", "A scan first", "Recall is", "fragile:", "Open a run", "A fix teaches")
    hints = ("A scan's answer", *hints, "A study reads", "Fill in a field")
    async with opened(size=size) as screen:
        for key, hint in enumerate(hints):
            await screen.press("escape", str(key))
            await screen.shows(hint, "No run is open")


async def test_search_filter_sort_and_details(copier, finished_run):
    async with opened(finished_run) as screen:
        await screen.shows("finished", "untrained")
        table = screen.app.query_one(TokenTable)
        await screen.press("4", "f")
        await screen.shows("8 shown")
        await screen.press("s", "end")
        assert (table.ids.tolist(), table.token) == (copier.untrained, copier.untrained[-1])
        await screen.press("/", *"inst", "enter")
        await screen.shows("1 shown", '"[/INST]"', "copy   FAIL")
        await screen.press("d")
        await screen.shows("It is broken (untrained)", "In its place", "looks untrained")
        await screen.shows("Spelling:", "Neighbours:", "Probe echo", "[Pixie]:[Pixie]")
        [people] = copier.tokenizer.encode(" people")
        await screen.press("escape", *"f" * 9)
        for query in (f"#{people}", "Ġpeople"):
            await screen.enter("#search", query)
            await screen.shows('" people"  id')
        await screen.press("d")
        await screen.shows("It is healthy", "n loads the model")
        await screen.press("n")
        await screen.shows("Neighbours:")


async def test_token_text_never_reaches_the_screen_as_a_control_sequence(finished_run):
    async with opened(finished_run) as screen:
        text = await screen.shows("8 untrained")
        await screen.press("4")
        text += await screen.shows(r'"\x1b[2J"', r'"\u202eabc"', '"[/INST]"', '"<script>"')
        for _ in tiny.UNTRAINED:
            await screen.press("down")
            text += screen.text() + html.unescape(screen.app.export_screenshot())
        assert not {"\x1b", "\u202e"} & set(text)


@pytest.mark.parametrize(
    ("target", "typed", "cause"),
    [
        ("/no/such/[/model]", {}, "neither a folder"),
        ("BERT", {}, "not a causal language model"),
        ("COPIER", {"probe": "[/nope].toml"}, "no probe or file '[/nope].toml'"),
        ("COPIER", {"ids": "999999"}, "has only 0 to"),
        ("COPIER", {"probe": "paper-literal"}, "control check failed"),
    ],
)
async def test_bad_input_opens_a_dialog_and_leaves_the_app_usable(
    copier, finished_run, tmp_path, target, typed, cause
):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    target = {"COPIER": copier.folder, "BERT": tmp_path}.get(target, target)
    async with opened(target, typed) as screen:
        await screen.shows("Error", "OK")
        assert cause in screen.app.screen.message
        await screen.press("enter")
        await screen.shows("copier  finished")
        screen.app.query_one("#runs", OptionList).focus()
        await screen.press("enter")
        await screen.shows("untrained")


async def test_the_settings_form_checks_values_and_passes_them_on(copier):
    async with opened() as screen:
        await screen.press("s")
        await screen.enter("#sample_rate", "7")
        await screen.shows("Bad --sample-rate '7'")
        await screen.press("enter")
        screen.app.screen.query_one("#ids", Input).value = "70-72"
        await screen.enter("#sample_rate", "0.5")
        await screen.shows("--ids=70-72 --sample-rate=0.5")
        await screen.enter("#name", copier.folder)
        await screen.shows("finished · 3 normal")


async def test_a_crash_in_the_engine_opens_a_dialog_and_the_run_continues(
    copier, home, monkeypatch
):
    async with opened(typed=SMALL_BLOCKS) as screen:
        with monkeypatch.context() as patch:
            patch.setattr(
                "glitchprober.engine.detect.classifier.Classifier.start", lambda self: 1 / 0
            )
            await screen.enter("#name", copier.folder)
            await screen.shows("ZeroDivisionError")
        assert "Traceback" in next(home.glob("runs/*/log.txt")).read_text()
        await screen.press("enter")
        await screen.shows("failed (p continues)")
        await screen.press("p")
        await screen.shows("finished")


async def test_pause_continue_and_the_question_on_quitting(copier, slow_blocks):
    async with opened(copier.folder, {"block_size": 1}) as screen:
        await screen.shows("untrained")
        await screen.press("q")
        assert isinstance(screen.app.screen, Dialog)
        await screen.shows("Keep it running", "Stop it")
        await screen.press("escape", "p")
        await screen.shows("interrupted (p continues)")
        done = screen.app.view.results.tested.sum()
        await screen.press("p")
        await screen.shows("Pause")
        while screen.app.view.results is None or screen.app.view.results.tested.sum() <= done:
            await asyncio.sleep(0.05)
            assert screen.app.view.is_running


async def test_the_console_repairs_on_the_spot_while_a_scan_runs(copier, slow_blocks):
    async with opened(copier.folder, {"block_size": 1}) as screen:
        await screen.shows("untrained")
        await screen.press("4", "enter")
        await screen.shows("Original", "FAIL", "broken (untrained)")
        assert screen.app.view.is_running
        await screen.enter("#entry", " people")
        await screen.shows('" people"', "pass")
        await screen.press("up")
        assert screen.app.query_one("#entry", Input).value.startswith("#")
        await screen.enter("#entry", "the zorblax way")
        text = await screen.shows("the «zorblax» way", "The model answers it")
        assert not re.search("pass|FAIL", text)
        await screen.press("escape", "escape", "4")
        await screen.shows("shown")


@pytest.mark.usefixtures("small_scorecard")
async def test_the_overview_leads_to_each_next_step(wiped_run, wiped_token, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened(wiped_run) as screen:
        await screen.shows(
            "it does not end its answers", "What to do", "1 unreadable", "Latin 1 of"
        )
        for key, name in (("b", "ban.json"), ("r", "report.html")):
            await screen.press(key)
            await screen.shows(name)
            await screen.press("enter")
            while not (tmp_path / name).exists():
                await screen.shows("Findings")
        await screen.press("b")
        await screen.shows("ban-2.json")
        await screen.enter("#path", "ban.json")
        await screen.shows("That name is taken")
        await screen.press("escape", "s")
        await screen.shows("own-copier-fixed")
        await screen.press("enter")
        await screen.shows("A fix repaired 1 of 1", "Saved:")
        await screen.press("t")
        await screen.shows("capital of France", "[…]")
    assert str(wiped_token) in (tmp_path / "ban.json").read_text()
    assert (tmp_path / "report.html").read_text().startswith("<!doctype")
    assert (tmp_path / "own-copier-fixed" / "model.safetensors").exists()


@pytest.mark.usefixtures("small_scorecard")
async def test_the_repair_pane_shows_the_scorecard_and_saves(wiped_run, tmp_path):
    async with opened(wiped_run) as screen:
        await screen.shows("finished", "unreadable")
        await screen.press("6")
        await screen.enter("#save", str(tmp_path / "fixed"))
        await screen.shows("embedding:", "held-out probe", "finished")
        assert (tmp_path / "fixed" / "model.safetensors").exists()


async def test_the_study_pane_plots_and_saves(finished_run, tmp_path):
    async with opened(finished_run) as screen:
        await screen.shows("finished", "untrained")
        await screen.press("7", "enter")
        await screen.shows("Suggested key layers", "Wasserstein distance between")
        await screen.press("w", "i")
        while len(list(finished_run.glob("figures/*.png"))) < 2:
            await screen.shows("Suggested")
        assert len(list(tmp_path.glob("config/glitchprober/models/*.toml"))) == 1


async def test_the_data_pane_checks_compares_and_exports(finished_run, tmp_path):
    (tmp_path / "a.txt").write_text("the way\n[/INST] \x1b[2J")
    async with opened(finished_run, size=(160, 40)) as screen:
        await screen.shows("finished", "untrained")
        await screen.press("8")
        await screen.enter("#check", str(tmp_path / "a.txt"))
        await screen.shows("2 hits", r'a.txt:2: "\x1b[2J"')
        await screen.enter("#compare", finished_run.name)
        await screen.shows("tested in both", "near-ties")
        await screen.enter("#export", str(tmp_path / "a.txt"))
        await screen.shows("Replace it?")
        await screen.press("enter")
        await screen.enter("#export", str(tmp_path / "a.html"))
        await screen.shows("Saved")
        await screen.enter("#check", str(tmp_path / "[/none]"))
        await screen.shows("Error", "No such")
    assert (tmp_path / "a.txt").read_text().startswith("the way")
    assert (tmp_path / "a.html").read_text().startswith("<!doctype")


async def test_the_command_palette_opens_a_pane():
    async with opened() as screen:
        await screen.press("ctrl+p", *"stud")
        await screen.shows("Where in the model")
        await screen.press("down", "enter")
        await screen.shows("A study reads")


def test_the_index_finds_tokens_among_256000(finished_run):
    results, rows = Results(Run(finished_run)), 256_000
    results.vocabulary = dataclasses.replace(
        results.vocabulary, texts=[f" Word{n}x" for n in range(rows)]
    )
    results.verdicts = np.zeros(rows, dtype=np.int8)
    index = TokenIndex(results)
    assert index.select("WORD255999X", "all", "by id").tolist() == [255_999]
    assert index.select("25599", "all", "by text").tolist()[:2] == [25_599, 125_599]


async def test_opening_a_run_asks_before_it_resumes_a_fix(cli, wiped_run, monkeypatch):
    with monkeypatch.context() as patch:
        fail_at_write(patch, 0)
        assert cli("fix", wiped_run).code == 3
    async with opened(wiped_run) as screen:
        await screen.shows("Unfinished run", "Only open")
        assert not screen.app.session.is_busy
