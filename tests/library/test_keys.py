"""No request may get another's answer because a key forgot one of its options."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilemul._contract.options import Options
from tilemul_workers._operands.operand import Operand
from tilemul_workers._product.validate import validate
from tilemul_workers._running.keys import PER_ROW_OPTIONS, merge_key, replay_key

SQUARE = np.ones((4, 4), np.int8)
VALUES = st.sampled_from(
    [
        None,
        False,
        True,
        0,
        1,
        2,
        0.0,
        -0.0,
        "x",
        "y",
        (0.0, None),
        (-0.0, None),
        *np.eye(4, dtype=int),
        np.array(1),
    ]
)


def keys(inline, name, value):
    """Those of a product that differs in one option alone, even where no check would let it."""
    operands = Operand(SQUARE), Operand(SQUARE, "b3:stored")
    product = validate(*(operands if inline == "a" else operands[::-1]), Options(), 1 << 20)
    object.__setattr__(product, "options", Options().model_copy(update={name: value}))
    return merge_key(product), replay_key(product, merge_key(product))


@settings(max_examples=30)
@given(inline=st.sampled_from("ab"), one=VALUES, other=VALUES)
def test_every_option_splits_both_keys_or_is_declared_per_row(inline, one, other):
    assume(repr(one) != repr(other))
    for name in Options.model_fields:
        (merge, replay), (other_merge, other_replay) = keys(inline, name, one), keys(inline, name, other)
        assert None not in (merge, replay)
        assert (merge, replay) == keys(inline, name, one)
        assert (merge == other_merge) == (name in PER_ROW_OPTIONS and inline == "a"), name
        assert replay != other_replay, name
