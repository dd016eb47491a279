from types import SimpleNamespace

import pytest

from glitchprober.profiles.model import default_key_layers
from glitchprober.profiles.probe import load_probe
from glitchprober.profiles.reading import ProfileError

PROBE = 'template = """\nSay: é\n{token} again: """\nmatch = "starts"\n'


@pytest.mark.parametrize(
    "saved", [PROBE, "\ufeff" + PROBE, PROBE.replace("\n", "\r\n"), f"\n\n# mine\n{PROBE}\n\n"]
)
def test_a_probe_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "mine.toml").write_bytes(saved.encode())
    spec = load_probe(str(tmp_path / "mine.toml"))
    assert (spec.name, spec.template, spec.match) == ("mine", "Say: é\n{token} again: ", "starts")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'template = "no slot"', "has it 0 times"),
        (b'template = "{token} {token}"', "has it 2 times"),
        (b'template = "{token}"\nprefill = "{token}"', "prefill"),
        (
            b'template = "{token}"\nmatch = "fuzzy"',
            "'starts', 'contains', 'verbatim', 'spelling' or",
        ),
        (b'template = "{token}"\nmax_new_tokens = 0', "max_new_tokens"),
        (b'template = "{token}"\nmax_tokens = 3', "max_tokens"),
        (b"template = {token}", "not valid TOML"),
        (b"", "template"),
        ('template = "{token}"'.encode("utf-16"), "UTF-8"),
        pytest.param(b"#" * (2 << 20), "1 MiB", id="huge"),
    ],
)
def test_a_bad_probe_file_is_named_with_its_fault(tmp_path, content, cause):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(ProfileError, match=r"bad\.toml") as raised:
        load_probe(str(tmp_path / "bad.toml"))
    assert cause in str(raised.value)


def test_key_layers_come_from_a_profile_or_the_same_relative_depth():
    gemma = {"model_type": "gemma", "num_hidden_layers": 18, "hidden_size": 2048}
    assert default_key_layers(SimpleNamespace(**gemma | {"num_key_value_heads": 1}), 18) == list(
        range(6, 16)
    )
    assert default_key_layers(SimpleNamespace(), 32) == list(range(19, 29))
    assert default_key_layers(SimpleNamespace(), 12) == [7, 8, 9, 10]
    for depth in range(1, 130):
        layers = default_key_layers(SimpleNamespace(), depth)
        assert 0 <= layers[0] <= layers[-1] < depth


def test_a_probe_in_the_config_dir_is_found_by_name(tmp_path):
    (folder := tmp_path / "config" / "glitchprober" / "probes").mkdir(parents=True)
    for name in ("mine", "echo"):
        (folder / f"{name}.toml").write_text('template = "Say {token}"')
    assert load_probe("mine").template == "Say {token}" != load_probe("echo").template
    with pytest.raises(ProfileError, match="one of: echo, mine"):
        load_probe("other")
