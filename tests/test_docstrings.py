"""The public signatures and docstrings agree with the settings, and their examples run."""

import dataclasses
import doctest
import inspect
import logging
import re
import shutil
import warnings
from pathlib import Path
from typing import Literal, get_args, get_origin

import griffe
import jsonargparse
import lightning
import pytest
import torch
import transformers

import lightning_tap
from lightning_tap import ActivationTap, ConfigError, DataSaver, Recorder, open_run
from lightning_tap.analysis.nonfinite import NonFinite
from lightning_tap.analysis.report.catalog import PLOTS
from lightning_tap.capture.dry_run.preview import LayerPreview, Preview, RulePreview, StreamPreview
from lightning_tap.comparison.pairing import Unpaired
from lightning_tap.comparison.result import Comparison, Divergence
from lightning_tap.config.settings import Rule, SaverSettings, TapSettings, validate
from lightning_tap.huggingface import TapCallback
from lightning_tap.run import PlotName
from lightning_tap.write.stats import Stats
from tests.support import huggingface, models

EXPORTED = {name: getattr(lightning_tap, name) for name in lightning_tap.__all__}
RESULTS = [
    *(Stats, NonFinite, Comparison, Divergence, Unpaired),
    *(Preview, RulePreview, StreamPreview, LayerPreview),
]
TAP_FIELDS = Rule.model_fields | TapSettings.model_fields
FIELDS = dict.fromkeys([ActivationTap, TapCallback, Recorder], TAP_FIELDS)
FIELDS[DataSaver] = SaverSettings.model_fields
RECORDER_ARGUMENTS = {"model", "optimizers", "schedulers", "scaler", "resume", "distributed"}


def public_objects():
    """Yield each public class and function, and the members that are not a trainer's hooks."""
    for top in [*EXPORTED.values(), TapCallback, *RESULTS]:
        yield top
        for base in getattr(top, "__mro__", ()):
            if not base.__module__.startswith("lightning_tap"):
                continue
            for name, member in vars(base).items():
                function = getattr(member, "fget", getattr(member, "__func__", member))
                is_public = name == "__getitem__" or not re.match("_|on_|teardown", name)
                if is_public and inspect.isfunction(function):
                    yield member if isinstance(member, property) else function


def name_of(public):
    return getattr(public, "fget", public).__qualname__


def sections(public):
    docstring = griffe.Docstring(inspect.cleandoc(public.__doc__), lineno=1)
    parsed = docstring.parse("google", warn_missing_types=False)
    return {section.kind.value: section.value for section in parsed}


def described(public, section="parameters"):
    return {each.name.lstrip("*"): each.description for each in sections(public).get(section, ())}


def choices(annotation):
    """Return the values of all the `Literal`s inside a type."""
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for inner in get_args(annotation) for value in choices(inner)}


PUBLIC = list(dict.fromkeys(public_objects()))


@pytest.mark.parametrize("public", PUBLIC, ids=name_of)
def test_a_docstring_has_every_argument_and_the_result(public, caplog):
    assert public.__doc__
    with caplog.at_level(logging.WARNING):
        found = sections(public)
    assert not caplog.messages
    if public in RESULTS:
        is_tuple = issubclass(public, tuple)
        fields = public._fields if is_tuple else [f.name for f in dataclasses.fields(public)]
        assert [*described(public, "attributes")] == [f for f in fields if not f.startswith("_")]
    elif inspect.isfunction(public) or public in (*FIELDS, EXPORTED["ReplayLoader"]):
        signature = inspect.signature(public)
        arguments = [name for name in signature.parameters if name not in ("self", "cls")]
        if public is Recorder:  # It refers to ActivationTap for the settings.
            arguments = [a for a in arguments if a in ("path", "log") or a not in TAP_FIELDS]
        if public is TapCallback:
            arguments = ["path", "unknown"]
        assert [*described(public)] == arguments
        assert ("returns" in found) == (
            signature.return_annotation is not None and public is not Recorder.step
        )


@pytest.mark.parametrize(
    ("public", "own"),
    [
        (ActivationTap, set()),
        (TapCallback, set()),
        (Recorder, RECORDER_ARGUMENTS),
        (DataSaver, {"distributed"}),
    ],
)
def test_a_signature_has_every_setting_with_its_default_and_its_choices(public, own):
    parameters, fields = inspect.signature(public).parameters, FIELDS[public]
    assert parameters.keys() == {*fields, *own, "unknown"}
    defaults = {key: parameters[key].default for key in fields.keys() - {"path"}}
    defaults = {key: value for key, value in defaults.items() if value is not None}
    settings = SaverSettings if public is DataSaver else TapSettings
    assert validate(settings, defaults) == settings()
    texts = described(DataSaver if public is DataSaver else ActivationTap)
    for key, field in fields.items():
        assert choices(parameters[key].annotation) == choices(field.annotation), key
        assert choices(field.annotation) <= set(re.findall(r"\w+", texts[key])), key


def test_the_type_of_a_plot_name_has_every_plot():
    assert choices(PlotName) == PLOTS.keys()


@pytest.mark.parametrize("public", [Recorder, DataSaver])
def test_other_spellings_still_work_and_unknown_keys_name_the_nearest(public, path):
    first = [models.network()] if public is Recorder else []
    with pytest.raises(ConfigError, match="unknown key 'compresion': did you mean 'compression'"):
        public(*first, path, compresion="fast")
    public(*first, path, compression="SMALL", Mode="Append", **{"host-memory": "1 GB"}).close()
    stored = open_run(path).attempts[0]["settings"]
    assert (stored["compression"], stored["mode"]) == ("small", "append")
    assert stored["host_memory"] == 10**9


def test_the_parser_of_lightning_cli_lets_other_spellings_through():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(ActivationTap, "tap")
    spelt = {"mode": "Overwrite", "on_error": "WARN", "compression": "Fast", "dtype": "bf16"}
    spelt |= {"layers": "head", "record": ["Output-Grad"], "stages": "fit", "at": "LOG"}
    config = parser.parse_object(
        {"tap": {"class_path": "lightning_tap.ActivationTap", "init_args": spelt}}
    )
    usual = {"mode": "overwrite", "on_error": "warn", "compression": "fast", "dtype": "bfloat16"}
    usual |= {"layers": "head", "record": "output_grad", "stages": "train", "at": "log"}
    assert (
        ActivationTap(**config.tap.init_args.as_dict())._settings
        == ActivationTap(**usual)._settings
    )


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("examples") / "run.zarr", models.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    rules = [
        {"layers": ["blocks.*", "head"], "record": "output"},
        {"layers": "self", "record": ["state_dict", "optimizer", "rng", "batch"]},
    ]
    with Recorder(model, path, rules=rules, sample_id="id", optimizers=optimizer) as recorder:
        for number, (inputs, targets) in enumerate(models.loader(samples=16)):
            with recorder.step({"x": inputs, "id": torch.arange(4) + 4 * number}):
                torch.nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
    return path


@pytest.mark.parametrize("public", [p for p in PUBLIC if ">>>" in (p.__doc__ or "")], ids=name_of)
def test_an_example_runs(public, recorded):
    assert "examples" in sections(public), "only 'Examples:' is rendered as code"
    code = "".join(each.source for each in doctest.DocTestParser().get_examples(public.__doc__))
    for name in re.findall(r'"((?:run|before|after)\.zarr)"', code):
        shutil.copytree(recorded, name)
    Path("tap.yaml").write_text("{path: new.zarr, layers: head}")
    model, loader = models.Model() if "lightning." in code else models.network(), models.loader()
    inputs, targets = next(iter(loader))
    names = {**EXPORTED, "TapCallback": TapCallback, "torch": torch, "lightning": lightning}
    names |= {"model": model, "loader": loader, "inputs": inputs, "targets": targets}
    names |= {"optimizer": torch.optim.AdamW(model.parameters()), "run": open_run(recorded)}
    names |= {"tap": ActivationTap(record="custom")}
    if public is TapCallback:
        args = transformers.TrainingArguments("out", use_cpu=True, max_steps=1, save_strategy="no")
        names |= {"transformers": transformers, "args": args, "data": huggingface.texts(2)}
        names["model"] = huggingface.tiny_gpt2()
    with Recorder(model, "open.zarr") as recorder, warnings.catch_warnings():
        exec(code, names | {"recorder": recorder})
