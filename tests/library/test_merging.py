import numpy as np
import pytest
from tilemul_workers._running.keys import merge_key

from tilemul_workers._operands.operand import Operand
from tilemul_workers._product.validate import validate
from tilemul_workers._running import merging

WEIGHTS = Operand(np.ones((4, 4), np.float32), "b3:weights")


def product(rows=2, stored=WEIGHTS, dtype="float32", **options):
    return validate(Operand(np.full((rows, 4), rows, dtype)), stored, options, 1 << 20)


def test_requests_that_differ_only_in_their_rows_merge_and_split_again():
    products = [product(1, bias=[1, 2, 3, 4]), product(3, bias=[1, 2, 3, 4])]
    assert merge_key(products[0]) == merge_key(products[1]) is not None
    tall = merging.merge(products).a.dense
    assert [part["result"].tolist() for part in merging.split(products, {"result": tall})] == [
        [[1] * 4],
        [[3] * 4] * 3,
    ]


@pytest.mark.parametrize(
    "difference",
    [
        {"bias": 1},
        {"clamp": (-0.0, None)},
        {"transpose_b": True},
        {"top_k": 1},
        {"dtype": "float64"},
        {"out_dtype": "float16"},
        {"mode": "fast"},
        {"kernel": "portable"},
        {"stored": Operand(WEIGHTS.data, "b3:other")},
    ],
)
def test_any_other_difference_keeps_them_apart(difference):
    base = {"clamp": (0.0, None)}
    assert merge_key(product(**base)) != merge_key(product(**base | difference))


@pytest.mark.parametrize(
    "alone", [{"bias": [1, 2], "channel_axis": 0}, {"cache_a": "always"}, {"stored": Operand(WEIGHTS.data)}]
)
def test_some_requests_always_run_alone(alone):
    assert merge_key(product(**alone)) is None
