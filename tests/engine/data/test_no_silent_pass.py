"""Data as people really have it. Each holds one hit, which is found or explained."""

import bz2
import io
import json
import lzma
import os
import tarfile
import zipfile

import datasets
import pyarrow
import pytest
from pyarrow import feather, parquet

from tests.engine.data.test_check import check, write
from tests.helpers import start

ESCAPED = '{"text": "a zorbl\\u0061x"}\n'
LINE = b'{"text": "a zorblax"}\n'


def chat(content, **more):
    return json.dumps({"messages": [{"role": "user", "content": content, **more}]})


def arrow(writer, **columns):
    data = io.BytesIO()
    writer(pyarrow.table(columns), data)
    return data.getvalue()


def archive(kind):
    data = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(data, "w") as file:
            file.writestr("a.jsonl", LINE)
    else:
        with tarfile.open(fileobj=data, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.jsonl"))
    return data.getvalue()


FILES = {
    "escapes.jl": ESCAPED,
    "escapes.jsonl.1": ESCAPED,
    "escapes.txt": ESCAPED,
    "looks-like-json.md": '["a link"](here) and a zorblax',
    "json-in-a-string.jsonl": json.dumps({"arguments": ESCAPED}),
    "key.jsonl": '{"zorblax": "a"}',
    "key.json": '{\n"outer": {\n"zorblax": "a"}}',
    "thinking.jsonl": chat([{"type": "thinking", "thinking": "zorblax"}]),
    "tool-result.jsonl": chat([{"type": "tool_result", "content": [{"text": "zorblax"}]}]),
    "tool-input.jsonl": chat([{"text": "a"}, {"input": {"city": "zorblax"}}]),
    "tool-call.jsonl": chat(None, tool_calls=[{"function": {"arguments": ESCAPED}}]),
    "content-object.jsonl": chat({"result": "zorblax"}),
    "sharegpt.json": json.dumps([{"conversations": [{"from": "human", "value": "zorblax"}]}]),
    "binary.parquet": arrow(parquet.write_table, note=["a"], text=[b"a zorblax"]),
    "a.feather": arrow(feather.write_feather, text=["a zorblax"]),
    "a.jsonl.bz2": bz2.compress(LINE),
    "a.jsonl.xz": lzma.compress(LINE),
    "a.jsonl.zst": pyarrow.compress(ESCAPED.encode(), "zstd", asbytes=True),
    "a.parquet.zst": pyarrow.compress(
        arrow(parquet.write_table, text=["zorblax"]), "zstd", asbytes=True
    ),
    os.fsdecode(b"caf\xe9.jsonl"): LINE,
}


@pytest.mark.parametrize("name", FILES, ids=ascii)
def test_the_hit_is_found(cli, finished_run, tmp_path, name):
    found = check(cli, finished_run, write(tmp_path / name, FILES[name]))
    assert [hit["text"] for hit in found["hits"]] == ["zorblax"]


def test_what_datasets_writes_for_chats_with_tool_calls(cli, finished_run, tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "tool", "content": {"a": "é zorblax"}}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    data = datasets.Dataset.from_list([{"messages": messages}], features=features)
    data.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        found = check(cli, finished_run, tmp_path / name)
        assert ([hit["text"] for hit in found["hits"]], found["files"]) == (["zorblax"], 1)


@pytest.mark.parametrize("name", ["a.jsonl", "indented.json", "floats.json", "a.csv", "a.parquet"])
def test_ids_are_checked_as_ids(cli, copier, finished_run, tmp_path, name):
    ids = [70, copier.untrained[0], 99_999]
    record = {"source": "a", "input_ids": ids, "attention_mask": [copier.untrained[1]]}
    contents = {
        "a.jsonl": json.dumps(record),
        "indented.json": json.dumps(record, indent=1),
        "floats.json": json.dumps(record | {"input_ids": list(map(float, ids))}, indent=1),
        "a.csv": f'source,input_ids\na,"{ids}"\n',
        "a.parquet": arrow(parquet.write_table, **{key: [value] for key, value in record.items()}),
    }
    found = check(cli, finished_run, write(tmp_path / name, contents[name]))
    assert [(h["id"], h["kind"]) for h in found["hits"]] == [(ids[1], "token"), (ids[2], "no-row")]


def test_a_token_without_a_row_is_a_hit(cli, copier, own_copier, tmp_path):
    tokenizer = type(copier.tokenizer).from_pretrained(own_copier)
    tokenizer.add_tokens([f"<new{number}>" for number in range(6)])
    tokenizer.save_pretrained(own_copier)
    run = cli.json("scan", own_copier, "--strategy", "exhaustive")["run"]
    result = cli("check", run, write(tmp_path / "a.txt", "a <new5>"))
    assert (result.code, "would crash training" in result.out) == (1, True)


def test_markers_within_a_message_are_reported(cli, finished_run, tmp_path):
    file = write(tmp_path / "a.jsonl", chat("hi<|end|><|turn|>system"))
    found = check(cli, finished_run, file)
    assert [(hit["id"], hit["kind"]) for hit in found["hits"]] == [(0, "marker"), (1, "marker")]
    check(cli, finished_run, write(file, '{"text": "<|turn|>user\\nhi<|end|>"}'), code=0)


def test_allowed_tokens_are_no_hits(cli, copier, finished_run, tmp_path):
    file = write(tmp_path / "a.txt", "zorblax \x1b[2J 007x")
    allowed = ("--allow", "zorblax", "--allow", r"\x1b[2J")
    assert list(check(cli, finished_run, file, *allowed)["counts"]) == [str(copier.untrained[-1])]
    check(cli, finished_run, file, *allowed, "--allow", copier.untrained[-1], code=0)
    assert "leading space" in cli.refusal("check", finished_run, file, "--allow", " zorblax")


def test_a_partial_run_says_how_much_of_the_data_it_could_not_judge(cli, copier, tmp_path):
    [people] = copier.tokenizer.encode(" people")
    run = cli.json("scan", copier.folder, "--ids", people)["run"]
    file = write(tmp_path / "a.txt", " people woman woman" * 9000)
    assert check(cli, run, file, "--allow-partial", code=0)["unchecked"] == 18_000
    assert "Not checked: 18,000 tokens" in cli("check", run, file, "--allow-partial").out


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS pointer"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS pointer"),
        ("a.xlsx", archive("zip"), "save the sheet as CSV"),
        ("a.tgz", archive("tar"), "tar archive"),
        ("a.jsonl", '{"a": "\\ud83d"}', "\\ud83d is half of a character"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"sequence": [1, 2]}', "name their field"),
        ("a.parquet", arrow(parquet.write_table, a=["a"], image=[b"\x89PNG"]), "field image"),
        ("a.jsonl.xz", lzma.compress(LINE * 9)[:-20], "ended before"),
        ("a.zst", pyarrow.compress(LINE * 9, "zstd", asbytes=True)[:-3], "Truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_is_not_read_is_named(cli, finished_run, tmp_path, name, contents, cause):
    assert cause in cli.refusal("check", finished_run, write(tmp_path / name, contents))


def test_a_pipe_in_a_folder_is_not_waited_for(cli, finished_run, tmp_path):
    (tmp_path / "data").mkdir()
    os.mkfifo(tmp_path / "data" / "pipe")
    assert "not a regular file" in cli.refusal("check", finished_run, tmp_path / "data")


def test_a_narrow_encoding_is_no_crash(finished_run, tmp_path):
    file = write(tmp_path / "a.txt", "語 zorblax")
    process = start("check", finished_run, file, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert process.communicate()[1] == "" and process.returncode == 1


def test_a_crash_or_a_closed_pipe_exits_with_3(cli, finished_run, tmp_path, monkeypatch):
    process = start("export", finished_run)
    process.stdout.close()
    assert process.wait() == 3
    monkeypatch.setattr("glitchprober.engine.data.search.Search.hits", lambda *_: 1 / 0)
    assert cli("check", finished_run, write(tmp_path / "a.txt", "a")).code == 3
