"""Calibration and the rule "mse" choose among the same scales for an integer format, and those spare the outliers."""

import numpy as np
import pytest

import jax_blockscale as jbs
from support.oracles import oracle


@pytest.mark.parametrize("format", ["int4_g128", "uint4_g128"])
def test_an_outlier_is_clipped_by_under_a_thirteenth(rng, format):
    """The smallest scale is 7.5 / 8.1 of one that clips nothing. Rounding a zero point may cost half a scale more."""
    x = rng.standard_normal((256, 128), np.float32)
    x[:, 0] = rng.choice([-8, 8], len(x))
    q = jbs.quantize(x, format, scale_rule="mse")
    slack = oracle.element_scales(q)[:, 0] / 2 if format.startswith("uint") else 0
    assert (abs(oracle.values(q) - x)[:, 0] <= 8 / 13 + slack).all()


@pytest.mark.parametrize("format", ["int4_g32", "int8_g32"])
def test_the_values_of_every_code_are_kept_under_a_scale_of_either_sign(format):
    codes = np.resize(oracle.INTEGER_FORMATS[format].values, (8, 32))
    codes[:, 0] = codes.min()
    x = np.concatenate([codes * 0.75, codes * -0.75]).astype(np.float32)
    np.testing.assert_array_equal(oracle.values(jbs.quantize(x, format, scale_rule="mse")), x)
