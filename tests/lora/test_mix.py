import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trustlora.lora.adapter import Adapter, Factors
from trustlora.lora.mix import Mix, coefficients

ZEROS = {"linear": torch.zeros(6, 5), "conv": torch.zeros(4, 3, 3, 3)}
hundredths = st.integers(-200, 200).map(lambda n: n / 100)


def random_adapter(seed, layers=ZEROS):
    random = torch.Generator().manual_seed(seed)
    return Adapter(
        {
            name: Factors(
                torch.randn(2, *ZEROS[name].shape[1:], generator=random),
                torch.randn(len(ZEROS[name]), 2, generator=random),
            )
            for name in layers
        }
    )


ADAPTERS = {"a": random_adapter(0), "b": random_adapter(1), "part": random_adapter(2, ["conv"])}


def deltas(**chosen):
    return ZEROS | Mix.of("base", ADAPTERS, chosen).merge(ZEROS)


@given(hundredths)
def test_a_negated_delta_is_exactly_minus_the_delta(c):
    for name in ZEROS:
        assert torch.equal(deltas(a=-c)[name], -deltas(a=c)[name])


@given(hundredths, hundredths, hundredths)
def test_adapters_give_the_sum_of_their_products(a, b, part):
    chosen = {"a": a, "b": b, "part": part}
    for layer, merged in deltas(**chosen).items():
        expected = sum(
            c * np.einsum("or,r...->o...", pair.b.double(), pair.a.double())
            for name, c in chosen.items()
            if (pair := ADAPTERS[name].factors.get(layer))
        )
        np.testing.assert_allclose(merged, expected, atol=1e-5)


def test_identity_is_content_and_never_a_name():
    def identity(adapters, chosen, base="base"):
        return Mix.of(base, adapters, chosen).id

    half = identity(ADAPTERS, {"a": 0.5})
    assert identity({"renamed": random_adapter(0)}, {"renamed": 0.5}) == half
    assert identity(ADAPTERS, {"b": 0, "a": 0.501}) == half
    assert identity({"x": ADAPTERS["a"], "y": ADAPTERS["a"]}, {"x": 0.2, "y": 0.3}) == half
    assert identity({"a": ADAPTERS["b"]}, {"a": 0.5}) != half
    assert identity(ADAPTERS, {"a": 0.51}) != half
    assert identity(ADAPTERS, {"a": -0.5}) != half
    assert identity(ADAPTERS, {"a": 0.5}, base="retrained") != half


def test_weights_override_alpha_and_negation_comes_last():
    chosen = coefficients(0.3, {"semantic": 0.8, "night": 1}, ["semantic", "covariate"])
    assert chosen == {"covariate": -0.7, "semantic": -0.8, "night": 1}


@given(st.floats(0, 1))
def test_the_dial_always_sums_to_one(alpha):
    assert sum(coefficients(alpha).values()) == pytest.approx(1, abs=1e-12)
