import numpy as np
import pytest

from tilemul._contract.options import VALUE_CHECKS
from tilemul_workers._operands.operand import Operand
from tilemul_workers._product.validate import validate
from tilemul_workers._running.batches import batch_key, combine, split

WEIGHTS = Operand(np.ones((4, 4), np.float32), "b3:weights")


def product(rows=2, stored=WEIGHTS, dtype="float32", **options):
    return validate(Operand(np.full((rows, 4), rows, dtype)), stored, options, 1 << 20)


def test_requests_that_differ_only_in_their_rows_are_combined_and_split_again():
    products = [product(1, bias=[1, 2, 3, 4]), product(3, bias=[1, 2, 3, 4])]
    assert batch_key(products[0]) == batch_key(products[1]) is not None
    tall = combine(products).a.dense
    assert [part["result"].tolist() for part in split(products, {"result": tall})] == [
        [[1] * 4],
        [[3] * 4] * 3,
    ]


@pytest.mark.parametrize(
    "difference",
    [
        {"bias": 1},
        {"threshold": 1},
        {"metric": "cosine"},
        {"traversal": "z"},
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
    assert batch_key(product(**base)) != batch_key(product(**base | difference))


@pytest.mark.parametrize(
    "alone", [{"bias": [1, 2], "channel_axis": 0}, {"cache_a": "always"}, {"stored": Operand(WEIGHTS.data)}]
)
def test_some_requests_always_run_alone(alone):
    assert batch_key(product(**alone)) is None


@pytest.mark.parametrize("name", sorted(VALUE_CHECKS.keys() - {"a_zero_point", "allow", "exclude"}))
def test_each_value_that_is_not_per_row_keeps_them_apart(name):
    """A new option that is a value must join the key, or `combine` must carry it."""
    stored = Operand(np.ones((4, 4), np.int8), "b3:bytes")
    beside = {"multiplier": {"exponent": 0}, "exponent": {"multiplier": 9}}.get(name, {})

    def key(value):
        given = {name: (value, None) if name == "clamp" else value, **beside}
        return batch_key(product(2, stored, "int8", out_dtype="int32", **given))

    assert key(1) == key(1) != key(2)
