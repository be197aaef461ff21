"""Settings files as people write them."""

from pathlib import Path

import pytest
import torch

from lightning_tap import ActivationTap, ConfigError, Recorder, open_run
from tests.support import models
from tests.support.checks import ROOT

CLEAN = """\
host_memory: 500000000
rules:
  - layers: ["0", "off", "*.Mlp"]
    record: [output_grad]
    every: 1000
  - layers: ["1.0"]
    record: [output_grad]
    every: 1000
"""
MEANT = {
    "host_memory": 500_000_000,
    "rules": [
        {"layers": ["0", "off", "*.Mlp"], "record": "output_grad", "every": 1000},
        {"layers": "1.0", "record": "output_grad", "every": 1000},
    ],
}
SPELLINGS = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    **{name: CLEAN.encode(name) for name in ("utf-16-le", "utf-32", "utf-32-le", "utf-32-be")},
    "letter case": CLEAN.replace("every", "EVERY")
    .replace("output_grad", "Output_Grad")
    .replace("rules", "Rules")
    .encode(),
    "hyphens": CLEAN.replace("_", "-").encode(),
    "numbers": CLEAN.replace("1000", "1e3").replace("500000000", "0.5 gb").encode(),
    "underscores in numbers": CLEAN.replace("1000", "1_000").encode(),
    "unquoted names": CLEAN.replace('"0", "off"', "0, off").replace('["1.0"]', "1.0").encode(),
    "one value for a list": CLEAN.replace("[output_grad]", "output_grad").encode(),
    "empty values": (CLEAN + "    stop:\npath: null\n").encode(),
    "anchors": b"""
        host_memory: 5e8
        rules:
          - &first {layers: [0, "off", "*.Mlp"], record: &kinds [output_grad], every: 1000}
          - <<: *first
            layers: "1.0"
            record: *kinds
    """,
}


def load(content, **overrides):
    Path("tap.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return ActivationTap.from_yaml("tap.yaml", **overrides)._settings


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_settings(spelling):
    assert load(SPELLINGS[spelling]) == ActivationTap(**MEANT)._settings


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)
MERGE_BOMB = "a0: &a0 {}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("every: 2\nlayers: *.mlp", 'line 2: .*quote the pattern, as in "\\*.mlp"'),
        ("every: 2\nlayers: [head, *mlp]", "line 2: .*quote the pattern"),
        ("layers:\n  - a\n  - 1.10", 'line 3: 1.10 is a number to YAML: write "1.10"'),
        ("layers: a\nevery: 1\nLayers: b", "line 3: layers is given twice"),
        ("rules:\n\t- layers: a", "line 2: YAML takes no tabs: write spaces"),
        ("", "line 1: the file is empty: write settings"),
        ("# only a comment", "the file is empty"),
        ("- layers: a", "line 1: no keys at the top"),
        ("layers: [a\nevery: 2", "line 2: .*check the indentation"),
        ("rules:\n  - layers: a\n  - layers: b\n    evry: 2", "line 4: rule 2: unknown key 'evry'"),
        ("layers: a\nrecord:\n  - output\n  - gradient", "line 4: record='gradient'"),
        ("layers: !!python/object/apply:os.mkdir [ran]", "line 1: the tag .* is not read"),
        ("layers: a\n---\nlayers: b", "line 2: .*single document"),
        ("layers: a\nname: caf\xe9".encode("latin-1"), "line 2: .*save the file as UTF-8"),
        ("layers: &loop [*loop]", "expands past 1 MB"),
        pytest.param(BOMB, "expands past 1 MB", id="aliases"),
        pytest.param(MERGE_BOMB, "expands past 1 MB", id="merges"),
        pytest.param("layers: " + "[" * 5000, "nested too deeply", id="depth"),
        pytest.param("#" * 1_000_001, "is over 1 MB", id="size"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_an_error_with_file_and_line(content, message):
    with pytest.raises(ConfigError, match=f"tap.yaml.*{message}"):
        load(content)
    assert not Path("ran").exists()


def test_keywords_override_the_file_and_every_rule_in_it():
    settings = load(CLEAN + "path: a.zarr\n", path=Path("b.zarr"), every=3)
    assert (settings.path, [rule.every for rule in settings.rules]) == (
        str(Path("b.zarr").resolve()),
        [3, 3],
    )
    assert load("layers: a\nevery: 2", layers="b").rules[0].layers == ("b",)
    with pytest.raises(ConfigError, match=r"^host_memory='lots'"):
        load(CLEAN, host_memory="lots")
    with pytest.raises(ConfigError, match=r"missing\.yaml: No such file"):
        ActivationTap.from_yaml("missing.yaml")


def test_a_recorder_reads_the_same_files(path):
    model = models.network()
    with (
        Recorder.from_yaml(model, ROOT / "configs/minimal.yaml", path=path) as recorder,
        recorder.step(),
    ):
        output = model(torch.randn(2, 4))
    assert torch.equal(open_run(path)["train/output/head"].tensor(0), output)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```yaml\nlayers: head\n```\n", "line 1: the file has a Markdown fence"),
        ("path:\xa0run.zarr\nlayers: head\n", "line 1: a no-break space"),
    ],
)
def test_what_pasting_leaves_behind_is_named(tmp_path, text, message):
    (tmp_path / "tap.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        ActivationTap.from_yaml("tap.yaml")


def test_self_is_a_keyword_in_any_letter_case():
    preview = ActivationTap(layers="Self", record="state_dict").plan(models.network())
    assert preview.rules[0].layers == ("self",)
