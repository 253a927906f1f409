"""Quantized weights of each form, for tests."""

import numpy as np

import tilemul

EXAMPLES = ("symmetric", "zero points", "offsets", "whole rows")


def example(kind, outputs=37, inputs=101):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(outputs, inputs))
    if kind == "offsets":
        scales, offsets = rng.normal(size=(2, outputs, -(-inputs // 16)))
        return tilemul.Quantized(rng.integers(0, 16, weights.shape), scales, offsets=offsets)
    if kind == "whole rows":
        return tilemul.quantize(weights, 8, None)
    return tilemul.quantize(weights, symmetric=kind == "symmetric")


def assert_same(found, wanted):
    assert type(found) is tilemul.Quantized
    assert vars(found).keys() == vars(wanted).keys()
    for name, field in vars(wanted).items():
        np.testing.assert_array_equal(getattr(found, name), field, name, strict=True)
