import csv
import gzip
import io
import json
import random
import subprocess
import sys
from collections import Counter

import pyarrow
import pytest
from pyarrow import parquet

from glitchprober.engine.data import json_files, passage
from tests.helpers import EMBEDDINGS, change_weights, start

TEXTS = ["the way", 'say "zorblax",\nthen <script>', "", "é\x1b[2J and a|`b; 007x"]
RECORDS = [{"n": number, "text": text, "note": "fine"} for number, text in enumerate(TEXTS)]


def table(delimiter=",", before=""):
    text = io.StringIO()
    writer = csv.DictWriter(text, RECORDS[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(RECORDS)
    return before + text.getvalue()


def as_parquet():
    data = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), data)
    return data.getvalue()


JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
FILES = {  # name: the contents, and the lines of the two records with hits
    "a.jsonl": (JSON_LINES, 2, 4),
    "blank-lines.jsonl": (JSON_LINES.replace("}\n", ', "x": NaN}\n\n'), 3, 7),
    "windows.jsonl": ("\ufeff" + JSON_LINES.replace("\n", "\r\n"), 2, 4),
    "lines.json": (JSON_LINES, 2, 4),
    "one-line.json": (json.dumps(RECORDS), 1, 1),
    "indented.json": (json.dumps({"version": "1", "data": RECORDS}, indent=1), 9, 19),
    "a.csv": (table(), 3, 6),
    "excel.CSV": ("\ufeff" + table(";").replace("\n", "\r\n"), 3, 6),
    "title.csv": (table(before="Prompts of May,,\n\n"), 5, 8),
    "sep.csv": (table(";", "sep=;\n"), 4, 7),
    "a.tsv": (table("\t"), 3, 6),
    "a.csv.gz": (gzip.compress(table().encode()), 3, 6),
    "a.parquet": (as_parquet(), 2, 4),
    "a.parquet.gz": (gzip.compress(as_parquet()), 2, 4),
}


def write(path, contents):
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def check(cli, *arguments, code=1):
    result = cli("check", *arguments, "--json")
    assert result.code == code, result.err
    return json.loads(result.out)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("options", [(), ("--field", "Text")], ids=["all", "field"])
def test_every_format_gives_the_hits_of_its_values(
    cli, copier, finished_run, tmp_path, name, options
):
    contents, *lines = FILES[name]
    found = check(cli, finished_run, write(tmp_path / name, contents), *options)
    expected = [
        (line, token)
        for line, text in zip(lines, TEXTS[1::2], strict=True)
        for token in copier.tokenizer.encode(text)
        if token in copier.untrained
    ]
    assert [(hit["line"], hit["id"]) for hit in found["hits"]] == expected
    assert found["counts"] == {str(token): 1 for _, token in expected}
    assert all(hit["field"].endswith("text") for hit in found["hits"])
    check(cli, finished_run, tmp_path / name, "--field", "note", code=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_cutting_a_long_text_changes_no_hit(
    cli, copier, finished_run, tmp_path, monkeypatch, seed, name
):
    monkeypatch.setattr(json_files, "PIECE", 1000)
    rng, rows = random.Random(seed), cli.rows(finished_run)
    words = [row["text"] for row in rows if row["failed"] is not None] + ["\n"] * 30 * (seed % 2)
    text = "".join(rng.choices(words, k=passage.BODY))
    file = write(tmp_path / name, json.dumps([text]) if name == "a.json" else text)
    expected, line = [], 1
    for token in copier.tokenizer.encode(text):
        expected += [(line, token)] * bool(rows[token]["failed"])
        line += rows[token]["text"].count("\n") * (name == "a.txt")
    found = check(cli, finished_run, file, "--tokens", "failed")
    assert [(hit["line"], hit["id"]) for hit in found["hits"]] == expected


@pytest.mark.parametrize("indent", [None, 2])
def test_chat_messages_are_checked_inside_the_template(cli, copier, own_copier, tmp_path, indent):
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][1].zero_())
    run = cli.json("scan", own_copier)["run"]
    messages = [{"role": "user", "content": "a zorblax"}, {"role": "assistant", "content": "the"}]
    found = check(
        cli, run, write(tmp_path / "chat.jsonl", json.dumps({"messages": messages}, indent=indent))
    )
    ids = copier.tokenizer.apply_chat_template(messages)["input_ids"]
    assert Counter(hit["id"] for hit in found["hits"]) == Counter(
        token for token in ids if token in (1, *copier.untrained)
    )
    assert [hit["field"] for hit in found["hits"]] == [f"messages[{n}].content" for n in (0, 0, 1)]


@pytest.mark.parametrize(
    ("name", "contents", "options", "cause"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", (), "a.txt, line 2: not UTF-8"),
        ("a.csv", table().encode("utf-16"), (), "UTF-16"),
        ("a.csv", 'a,b\n1,2\n"3,4\n', (), "a.csv, line 3: not a valid table"),
        ("a.csv", "a,b\n1,2\n1,2\n1,2,3\n", ("--field", "b"), "line 4: 3 cells"),
        ("a.jsonl", '{"a": "b"}\n{"a": b}\n', (), "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"a": "b"}\n{"a": "b\n', (), "line 2"),
        ("a.json", '[\n{"a": "b"},', (), "never ends"),
        ("a.json", "[" * 5000 + "]" * 5000, (), "nested too deeply"),
        ("a.jsonl", JSON_LINES, ("--field", "txet"), "field named txet"),
        ("a.txt", "words", ("--field", "text"), "field named text"),
        ("a.txt.gz", gzip.compress(b"the way " * 99)[:-12], (), "a.txt.gz: Compressed file ended"),
        ("a.parquet", as_parquet()[:-9], (), "not valid Parquet"),
        ("a.txt", "", (), "no text in"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_cannot_be_read_is_never_clean(
    cli, finished_run, tmp_path, name, contents, options, cause
):
    assert cause in cli.refusal("check", finished_run, write(tmp_path / name, contents), *options)


def test_a_folder_goes_on_past_a_bad_file(cli, finished_run, tmp_path):
    (folder := tmp_path / "data" / "inner").mkdir(parents=True)
    (folder / "loop").symlink_to(folder.parent)
    for name, contents in {"a.png": b"\x89PNG", "b.md": "\x1b[2J", ".hidden": b"\xff"}.items():
        write(folder / name, contents)
    result = cli("check", finished_run, folder.parent, tmp_path / "missing")
    assert (result.code, result.err.count("Error"), "\x1b" in result.out) == (2, 2, False)
    assert r'b.md:1: "\x1b[2J"' in result.out


def test_a_partial_run_needs_consent(cli, copier, tmp_path):
    run = cli.json("scan", copier.folder, "--ids", ",".join(map(str, copier.untrained)))["run"]
    file = write(tmp_path / "a.txt", "zorblax")
    assert "--allow-partial" in cli.refusal("check", run, file)
    assert len(check(cli, run, file, "--allow-partial")["hits"]) == 1


@pytest.mark.parametrize("contents", [JSON_LINES.encode(), as_parquet()], ids=["json", "parquet"])
def test_standard_input(finished_run, contents):
    process = start("check", finished_run, "-", "--json", stdin=subprocess.PIPE, text=False)
    assert len(json.loads(process.communicate(contents)[0])["hits"]) == 5


def test_it_needs_neither_the_model_nor_torch(finished_run, tmp_path):
    file = write(tmp_path / "a.jsonl", json.dumps([{"role": "user", "content": "zorblax"}]))
    code = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    code += "import glitchprober.gp_tui.__main__"
    result = subprocess.run(
        [sys.executable, "-c", code, "check", finished_run, file], capture_output=True
    )
    assert (result.returncode, result.stderr) == (1, b"")
