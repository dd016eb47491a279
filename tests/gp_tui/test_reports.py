import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from selenium import webdriver
from selenium.webdriver.common.by import By

from glitchprober.engine.escapes import quoted
from glitchprober.gp_tui.report import contents, markdown
from tests import tiny

GITHUB = MarkdownIt("commonmark").enable("table")


def code_spans(text):
    inline = [child for token in GITHUB.parse(text) for child in token.children or []]
    ours = {"text", "code_inline", "strong_open", "strong_close", "hardbreak"}
    assert {child.type for child in inline} <= ours
    return [child.content for child in inline if child.type == "code_inline"]


@given(st.text("`|\\<>[]()*_ \n&a!#", max_size=12))
def test_any_text_stays_text_in_a_markdown_table(text):
    assert code_spans(markdown._table(["a"], [[markdown._cell(quoted(text))]])) == [quoted(text)]


@given(st.text('`|\\<>[]()*_"&a!#:/~ id1', max_size=16))
def test_any_text_stays_text_in_a_sentence(text):
    sentence = f"It writes {quoted(text)} (id 1), and {text}."
    [inline] = [token for token in GITHUB.parse(markdown._prose(sentence)) if token.children]
    assert {child.type for child in inline.children} <= {"text", "code_inline"}


@pytest.mark.parametrize("command", ["export", "doctor", "compare"])
def test_a_report_opens_with_its_conclusion(
    cli, copier, finished_run, own_copier, wiped_token, tmp_path, command
):
    arguments = {"export": [finished_run], "doctor": [own_copier]}.get(command)
    arguments = arguments or [
        finished_run,
        cli.json("scan", own_copier, "--strategy", "exhaustive")["run"],
    ]
    for ending in ("md", "html"):
        assert cli(command, *arguments, "-o", tmp_path / f"report.{ending}").code in (0, 1)
    text = (tmp_path / "report.md").read_text()
    start = "\n".join(text.splitlines()[:20])
    conclusion = "made tokens less likely" if command == "compare" else "does not end its answers"
    assert all(part in start for part in (conclusion, "revision", "date", "Findings", "Next steps"))
    assert text.index("## Next steps") < text.index("## Tokens") < text.index("## Method")
    assert conclusion in (tmp_path / "report.html").read_text().partition("</h1>")[0]
    assert ".md" in cli.refusal(command, *arguments, "-o", tmp_path / "report.pdf")


def test_the_markdown_report_lists_every_bad_token(cli, finished_run):
    spans = code_spans(cli("export", finished_run, "--format", "md").out)
    assert {quoted(row["text"]) for row in cli.rows(finished_run) if row["failed"]} <= set(spans)


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in ("headless", "disable-gpu", "disable-background-networking", "no-first-run"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it cannot start as root otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def column(browser, number):
    cells = f"[...document.querySelectorAll('#rows td:nth-child({number})')]"
    return browser.execute_script(f"return {cells}.map(cell => cell.textContent)")


def test_the_html_report_in_a_browser(cli, finished_run, tmp_path, browser):
    cli.json("fix", finished_run, "--method", "rule")
    assert cli("export", finished_run, "-o", tmp_path / "report.html").code == 0
    browser.get((tmp_path / "report.html").as_uri())
    assert set(column(browser, 2)[:8]) == set(map(quoted, tiny.UNTRAINED))
    page = browser.find_element(By.TAG_NAME, "body").text
    assert all(part in page for part in ("8 glitch", "held-out probe", "sample rate 0.4"))
    assert len(browser.find_elements(By.TAG_NAME, "svg")) == 2

    browser.find_element(By.ID, "search").send_keys("<SCR")
    assert column(browser, 2) == ['"<script>"']
    browser.find_element(By.CSS_SELECTOR, "#rows tr").send_keys("\n")
    browser.find_element(By.TAG_NAME, "summary").click()
    evidence = browser.find_element(By.ID, "evidence").text
    assert "[<script>]:[" in evidence and "tags: fail" in evidence
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_30000_failures_make_only_the_rows_in_sight(
    cli, finished_run, tmp_path, browser, monkeypatch
):
    text = '"</script><img src=x onerror=alert({})><!--"'
    tokens = [(n, text.format(n), "glitch", "", [('"a"', False)], {}) for n in range(30_000)]
    monkeypatch.setattr(contents, "tokens", lambda *_: list(map(contents.Token._make, tokens)))
    cli("export", finished_run, "-o", tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())
    assert len(column(browser, 1)) == 100 and not browser.find_elements(By.TAG_NAME, "img")
    browser.find_element(By.ID, "search").send_keys("29999")
    assert column(browser, 2) == [text.format(29_999)]
