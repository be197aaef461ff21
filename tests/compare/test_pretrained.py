"""distilgpt2: SDPA attention for eager is harmless, and the exact GELU for its tanh one is not."""

import copy
from pydoc_data.topics import topics

import pytest
import torch

from lightning_tap import Recorder, compare

transformers = pytest.importorskip("transformers")
NAME = "distilbert/distilgpt2"
RULES = [
    {
        "layers": "**",
        "exclude": "self",
        "record": ["output", "output_grad"],
        "reduce": "fingerprint",
    },
    {"layers": "transformer.h.*", "record": ["output", "output_grad"]},
    {"record": ["batch", "loss"]},
]


def fine_tune(path, model, batches):
    model.transformer.wte.requires_grad_(False)  # most of the time would go into its update
    optimizer = torch.optim.AdamW(model.transformer.h.parameters(), lr=5e-5, fused=True)
    with Recorder(model, path, rules=RULES, optimizers=optimizer, quiet=True) as recorder:
        for ids in batches:
            with recorder.step(ids):
                optimizer.zero_grad()
                recorder.loss(loss := model(ids, labels=ids, use_cache=False).loss)
                loss.backward()
                optimizer.step()
    return path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No record of")  # a ModuleList is never called
def test_sdpa_is_rounding_and_another_gelu_is_found():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"{NAME} can't be had: {error}")
    batches = torch.tensor(tokenizer(topics["assignment"][:2000]).input_ids[:192]).view(3, 4, 16)
    eager = fine_tune("eager", copy.deepcopy(model), batches)
    model.set_attn_implementation("sdpa")
    result = compare(eager, fine_tune("sdpa", copy.deepcopy(model), batches))
    assert result.verdict == "rounding", result

    model.transformer.h[3].mlp.act = torch.nn.GELU()
    first = compare(eager, fine_tune("gelu", model, batches[:1])).first
    assert (first.step, first.stream) == (0, "train/output/transformer.h.3.mlp.act@fingerprint")
