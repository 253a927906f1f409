import json

import numpy as np
import pytest
from hypothesis import given, strategies as st

from tilemul_workers._engine.block_map import (
    BlockMap,
    CacheSizes,
    balanced_edges,
    block_map,
    edges,
    rectangularness_log2,
    walk,
)

TRAVERSALS = ["linear", "z", "u", "hilbert"]


@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    unit=st.tuples(st.integers(1, 9), st.integers(1, 48)),
    wanted=st.integers(1, 3000),
    traversal=st.sampled_from(TRAVERSALS),
)
def test_blocks_cover_every_element_once_on_unit_edges(shape, unit, wanted, traversal):
    chosen = block_map(shape, unit, lambda candidate: candidate.blocks >= wanted)
    extents, covered = chosen.extents(traversal), np.zeros(shape, int)
    for top, bottom, left, right in extents:
        covered[top:bottom, left:right] += 1
        assert (top % unit[0], left % unit[1]) == (0, 0)
        assert top < bottom <= top + chosen.largest[0]
        assert left < right <= left + chosen.largest[1]
    assert (covered == 1).all()
    assert len(extents) == chosen.blocks


@pytest.mark.parametrize(
    ("traversal", "expected"),
    [
        ("linear", [(0, 0), (1, 0), (2, 0), (3, 0), (0, 1)]),
        ("z", [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0)]),
        ("u", [(0, 0), (1, 0), (1, 1), (0, 1), (2, 0)]),
    ],
)
def test_first_steps(traversal, expected):
    assert list(zip(*walk(traversal, 2), strict=True))[:5] == expected


def step_lengths(traversal, grid_log2):
    return np.abs(np.diff(walk(traversal, grid_log2))).sum(axis=0)


def test_hilbert_never_jumps():
    assert step_lengths("hilbert", 5).tolist() == [1] * 1023


def test_ruys_published_traversal_totals(published):
    for case in json.loads((published / "ruy_block_map.json").read_text())["traversal"]:
        if case["num_blocks_base_log2"] <= 8:
            lengths = step_lengths(case["order"].lower(), case["num_blocks_base_log2"])
            assert ((lengths > 1).sum(), lengths.sum()) == (case["jumps"], case["total_l1_distance"])


@pytest.mark.parametrize(
    ("long", "short", "expected"), [(8, 8, 0), (15, 8, 0), (32, 2, 3), (300, 3, 6), (64, 1, 3)]
)
def test_rectangularness_keeps_eight_units_in_a_thin_region(long, short, expected):
    assert rectangularness_log2(long, short) == expected


def test_the_first_blocks_take_the_spare_units():
    assert edges(58, 6, 4).tolist() == [0, 18, 36, 48, 58]


@pytest.mark.parametrize(("line_bytes", "expected"), [(5, "linear"), (6, "u"), (50, "u"), (51, "hilbert")])
def test_traversal_follows_a_regions_bytes(line_bytes, expected):
    halves = BlockMap((200, 100), (1, 1), (1, 0), 2)
    assert halves.traversal(line_bytes, line_bytes, CacheSizes(1000, 10_000)) == expected


def test_sparse_rows_are_balanced_by_entries():
    indptr = np.append(0, np.cumsum([99] * 10 + [0] * 1000))
    assert balanced_edges(indptr, 2).tolist() == [0, 10, 1010]
