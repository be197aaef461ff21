"""Settings given as keywords."""

import inspect

import pytest

from lightning_tap import ActivationTap, ConfigError, DataSaver
from lightning_tap.config.settings import Rule, TapSettings, tap_settings


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"layer": "head"}, "unknown key 'layer': did you mean 'layers'"),
        ({"layer": "head", "record": "output"}, "unknown key 'layer'"),
        (
            {"rules": [{"layers": "a"}, {"layers": "a", "evry": 2}]},
            "rule 2: unknown key 'evry'.*'every'",
        ),
        ({"rules": [{"layers": "a", "mode": "append"}]}, "mode holds for the whole run"),
        ({"rules": ["head"]}, "rule 1: write keys with values"),
        ({"rules": [{"layers": "a"}], "every": 2}, "every stands beside rules: move it"),
        (
            {"layers": "a", "record": "outputs"},
            "record='outputs': did you mean 'output'.*input, output",
        ),
        ({"layers": "a", "record": "activations"}, "record='activations': Write one of: input"),
        ({"layers": "a", "record": []}, "at least one value"),
        ({"record": "output"}, "recording 'output' needs layers"),
        ({"layers": 1.10}, "layers=1.1: put the name in quotes"),
        ({"layers": int}, "write 'type:int'"),
        ({"layers": "re:("}, "fix the regular expression"),
        ({"layers": "a", "every": 0}, "every=0: .*greater than or equal to 1"),
        ({"layers": "a", "every": 1.5}, "every=1.5: write a whole number"),
        ({"layers": "a", "every": True}, "every=True: write a whole number"),
        ({"layers": "a", "at": "often"}, "write 'log', or a list"),
        ({"layers": "a", "at": [1], "every": 2}, "give one or the other"),
        ({"layers": "a", "start": 5, "stop": 5}, "write a stop above 5"),
        ({"layers": "a", "stages": "eval"}, "did you mean 'val'"),
        ({"layers": "a", "stages": "val", "record": "update"}, "only in training"),
        ({"layers": "a", "dtype": "int8"}, "one of: bfloat16, float16"),
        ({"host_memory": "lots"}, "host_memory='lots': write bytes, or a size such as"),
        ({"host_memory": "1,5 GB"}, "write bytes, or a size"),
        ({"host_memory": 512}, "that is 512 bytes; write at least '64KiB'"),
        ({"commit_seconds": float("inf")}, "write a number of seconds"),
        ({"mode": "w"}, "one of: create, append, overwrite"),
        ({"path": 5}, "write a path or URL"),
    ],
)
def test_a_bad_setting_says_what_to_write(given, message):
    with pytest.raises(ConfigError, match=message):
        ActivationTap(**given)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("0.5 gb", 5 * 10**8),
        ("64MiB", 2**26),
        ("2G", 2 * 10**9),
        ("1gi", 2**30),
        ("1e6", 10**6),
        (1e6, 10**6),
    ],
)
def test_sizes(size, expected):
    assert tap_settings({"host_memory": size}).host_memory == expected


def test_a_saver_takes_no_rule_keys(path):
    with pytest.raises(ConfigError, match="unknown key 'layers'"):
        DataSaver(path, layers="head")
    assert not path.exists()


def test_the_constructor_names_every_key_with_its_default():
    parameters = inspect.signature(ActivationTap).parameters
    assert parameters.keys() - {"unknown"} == {*Rule.model_fields, *TapSettings.model_fields}
    assert ActivationTap()._settings == TapSettings()
    assert not [
        key for key in parameters.keys() - {"unknown"} if f"{key}:" not in ActivationTap.__doc__
    ]
