import contextlib
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from trustlora.errors import InvalidAdapter
from trustlora.lora.adapter import Layer
from trustlora.lora.peft_files import parse_adapter

LONG_NAME = "block." + "a" * 60
LAYERS = {LONG_NAME: Layer(LONG_NAME, "renamed", (4, 3), ("renamed",))}
A, B = (f"base_model.model.{LONG_NAME}.lora_{factor}.weight" for factor in "AB")


def parse(config=None, tensors=None):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2} | (config or {})
    tensors = {A: torch.ones(2, 3), B: torch.ones(4, 2)} | (tensors or {})
    weights = save({key: tensor for key, tensor in tensors.items() if tensor is not None})
    return parse_adapter(json.dumps(config).encode(), weights, LAYERS)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"base_model.model.other.lora_A.weight": torch.ones(2, 3)}, "other.lora_A.* matches no"),
        ({"base_model.model.classifier.weight": torch.ones(2)}, "classifier.weight is not"),
        ({"base_model.model.renamed.lora_A.weight": torch.ones(2, 3)}, "repeats"),
        ({B: None}, "no lora_B"),
        ({A: None, B: None}, "no tensors"),
        ({A: torch.ones(2, 5)}, r"lora_A has the shape \(2, 5\)"),
        ({B: torch.ones(4, 3)}, r"rank 2 need \(4, 2\)"),
        ({A: torch.full((2, 3), torch.nan)}, "lora_A.weight has non-finite"),
        ({B: torch.full((4, 2), torch.inf)}, "lora_B.weight has non-finite"),
        ({A: torch.full((2, 3), 1e30), B: torch.full((4, 2), 1e30)}, "delta .* non-finite"),
        ({A: torch.ones(2, 3, dtype=torch.int8)}, "int8"),
    ],
)
def test_bad_tensors_are_refused_by_name(tensors, cause):
    with pytest.raises(InvalidAdapter, match=cause):
        parse(tensors=tensors)


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"modules_to_save": ["classifier"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"peft_type": "LOHA"},
        {"lora_alpha": float("nan")},
        {"rank_pattern": {"(": 2}},
        {"rank_pattern": {"a)|(?:b": 2}},
        {"alpha_pattern": {r"(a)\1": 2}},
        {"alpha_pattern": {"(.{900}){900}": 2}},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(config):
    with pytest.raises(InvalidAdapter, match=next(iter(config))):
        parse(config)


def test_a_pattern_that_would_backtrack_for_ever_simply_does_not_match():
    assert parse({"alpha_pattern": {"(a+)+b": 100}}).digest == parse().digest


def test_a_pickle_is_never_loaded():
    with pytest.raises(InvalidAdapter, match="not a readable safetensors"):
        parse_adapter(b'{"peft_type": "LORA"}', pickle.dumps({"a": 1}), LAYERS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_widths_give_the_same_adapter(dtype):
    assert parse(tensors={A: torch.ones(2, 3, dtype=dtype)}).digest == parse().digest


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=6), inner),
    max_leaves=4,
)
options = ["r", "lora_alpha", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"]


@given(st.dictionaries(st.sampled_from(options), json_values, max_size=2))
def test_any_config_gives_a_finite_delta_or_our_own_error(config):
    with contextlib.suppress(InvalidAdapter):
        assert parse(config).factors[LONG_NAME].delta().isfinite().all()
