"""Sparse times sparse gives a plain mask and stable sort of the exact product, however it runs."""

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.library.plans import plan_for
from tests.library.selections import assert_selects, candidates
from tests.sparse_pairs import exact_scores, skewed
from tilemul._contract.sparse import csr_from_parts
from tilemul_workers._engine.native import FEATURES, families
from tilemul_workers._operands.operand import Operand
from tilemul_workers._planning import planner, sparse_pairs
from tilemul_workers._product.validate import validate
from tilemul_workers._running import executor

compiled = pytest.mark.skipif("portable" not in FEATURES, reason="pruning needs the compiled kernels")


def draw(seed, columns=(1, 70, 300)):
    """Two operands as lines by depth, and options."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    dtype, depth = pick("float32", "float32", "float64", "int32"), pick(60, 60, 5000, 2**31 - 1)
    values = pick("normal", "positive", "positive", "ties", "special")
    b = skewed(random, pick(*columns), depth, 5, dtype, values)
    a = skewed(random, pick(1, 9, 30), depth, pick(1, 6), dtype, pick(values, values, "negative"))
    options = pick({}, {}, {"metric": "cosine"})
    if random.random() < 0.15:
        options |= {"bias": random.integers(-3, 3, b.shape[0])}
    if random.random() < 0.2:
        return a, b, options
    if b.shape[0] < 100 and random.random() < 0.5:
        a, options = b, options | {"pairs": pick("upper", "off_diagonal")}
    options |= pick({}, {"top_k": pick(1, 3, 1000)}, {"top_k": 2, "sparse_result": True}, {"top_k": 4})
    if "top_k" not in options or random.random() < 0.3:
        scores, shared = exact_scores(a, b, options)
        scores = np.sort(np.append(scores[shared & np.isfinite(scores)], 1))
        options["threshold"] = float(scores[int(len(scores) * pick(0.1, 0.9, 0.99))])
    options |= pick({}, {}, {}, {}, {"largest": False})
    options |= pick({}, {}, {"allow": random.random(b.shape[0]) < pick(0, 0.1, 0.7, 0.7)})
    if random.random() < 0.3:
        options["exclude"] = scipy.sparse.csr_array(random.random((a.shape[0], b.shape[0])) < 0.3)
    return a, b, options


def operands(client, a, b, seed):
    """Each inline or stored, and lying either way where the depth allows."""
    random, given = np.random.default_rng(seed), []
    for lines, is_left in ((a, True), (b, False)):
        turned = lines.shape[1] < 10_000 and random.random() < 0.5
        matrix = lines.T.tocsr() if turned else lines
        given.append((client.put(matrix) if random.random() < 0.6 else matrix, turned == is_left))
    (left, transpose_a), (right, transpose_b) = given
    return left, right, {"transpose_a": transpose_a, "transpose_b": transpose_b}


def check(client, seed, ways, **sizes):
    """Gives the kernels that served."""
    a, b, options = draw(seed, **sizes)
    left, right, flags = operands(client, a, b, seed)
    exact, kernels = {}, []
    for way in ways:
        kernels.append(client.explain(left, right, **flags, **options, **way).kernel)
        fused = not kernels[-1].startswith("numpy")
        scores, shared = exact[fused] = exact.get(fused) or exact_scores(a, b, options, fused)
        found = client.matmul(left, right, **flags, **options, **way)
        assert_selects(found, scores, scores, shared & candidates(scores, options), options)
    return kernels


@pytest.mark.parametrize("prunes", [False, pytest.param(True, marks=compiled)])
def test_every_combination_on_every_family(lib, monkeypatch, prunes):
    monkeypatch.setattr(sparse_pairs, "_MIN_PRODUCTS_A_KEPT_SCORE", -1000 if prunes else 10**9)
    monkeypatch.setattr(sparse_pairs, "_PRODUCTS_TO_RANK_AN_ENTRY", 0)
    kernels = []
    for seed in range(70):
        monkeypatch.setattr(planner, "_SHARD_BYTES", 2048 if seed % 3 == 0 else 1 << 25)
        monkeypatch.setattr(executor, "SMALL_SECONDS", seed % 2)  # without time, it goes to the workers
        monkeypatch.setattr(executor, "INLINE_SECONDS", 0)
        ways = [{"kernel": family} for family in families()]
        kernels += check(lib, seed + 1000 * prunes, ways)
    assert sum("pruned" in kernel for kernel in kernels) in (range(40, len(kernels)) if prunes else [0])


def test_through_http_and_on_workers(ray_tm):
    ways = [{}, {"placement": "workers"}]
    kernels = [kernel for seed in range(16) for kernel in check(ray_tm, seed, ways, columns=(70, 900, 900))]
    assert {kernel.split("_")[-2] for kernel in kernels} == {"postings", "pruned"}


@compiled
def test_explain_says_which_method_and_why(lib):
    random = np.random.default_rng(0)
    a, b = (skewed(random, lines, 60, 6, "float32", "positive") for lines in (10, 3000))
    stored, spoilt = lib.put(b), b.copy()
    spoilt.data[5] = np.inf
    for options in ({"top_k": 5}, {"threshold": 3}, {"top_k": 5, "metric": "cosine"}):
        plan = lib.explain(a, stored.T, **options)
        assert plan.kernel.endswith("pruned_f32")
        assert "skip most products" in plan.rejected["portable_postings_f32"]
        assert plan.b.cached
    long = scipy.sparse.csr_array(np.ones((300, 100), np.float32))
    for left, right, options, why in [
        (a, stored.T, {}, "neither top_k nor a threshold"),
        (a, stored.T, {"top_k": 5, "largest": False}, "smallest"),
        (a, stored.T, {"top_k": 5, "scale": -1}, "scale"),
        (a, stored.T, {"top_k": 1000}, "too few products"),
        (a, b.T, {"top_k": 5}, "not always cached"),
        (a, lib.put(spoilt).T, {"top_k": 5}, "not finite"),
        (long, lib.put(long).T, {"top_k": 5}, "over 64 entries"),
    ]:
        plan = lib.explain(left, right, **options)
        assert plan.kernel.endswith("postings_f32")
        assert why in plan.rejected["portable_pruned_f32"]


def test_the_reused_side_is_listed_once(lib):
    b = skewed(np.random.default_rng(0), 200, 60, 6, "float32")
    stored = lib.put(b)
    for left, right, name in ((b[:3], stored.T, "b"), (stored, b[:3].T, "a")):
        lib.matmul(left, right)
        side = getattr(lib.explain(left, right), name)
        assert (side.layout, side.shards_ready) == ("float32 postings", 1)


@pytest.mark.parametrize("family", families())
def test_integers_are_exact_or_an_error(lib, family):
    a, b = (scipy.sparse.csr_array(np.array(x)) for x in ([[2**62, 2**62, -(2**62)]], [[1], [1], [1]]))
    assert lib.matmul(a, b, kernel=family).data.tolist() == [2**62]
    bytes_ = scipy.sparse.csr_array(np.full((1, 40_000), 255, np.uint8))
    for left, right, options in ((a, 2 * b, {}), (a, 2 * b, {"top_k": 1}), (bytes_, bytes_.T, {})):
        with pytest.raises(tilemul.ResultOverflowError):
            lib.matmul(left, right, kernel=family, **options)


@pytest.mark.parametrize("family", families())
def test_the_epilogue_applies_to_candidates_only(lib, family):
    random = np.random.default_rng(0)
    a, b = (skewed(random, lines, 60, 3, "int8") for lines in (20, 90))
    shared, each = exact_scores(a, b, {})[1], np.arange(1, 91)
    for options in (
        {"scale": each / 7, "bias": -each, "out_dtype": "int8", "clamp": (-5, 50)},
        {"multiplier": each << 23, "exponent": each % 3, "out_dtype": "int16"},
        {"scale": each / 7, "bias": each, "out_dtype": "float16"},
    ):
        found = lib.matmul(a, b.T, kernel=family, **options)
        assert np.array_equal(found.indices, np.nonzero(shared)[1])
        assert np.array_equal(found.data, lib.matmul(a.toarray(), b.toarray().T, **options)[shared])


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 5, 4), (3, 0, 4), (3, 5, 0), (3, 5, 4)])
def test_operands_without_entries(lib, rows, depth, columns):
    a, b = scipy.sparse.csr_array((rows, depth)), scipy.sparse.csr_array((depth, columns))
    found = lib.matmul(a, b)
    assert (found.shape, found.nnz) == ((rows, columns), 0)
    assert lib.topk(a, b, 2)[1].tolist() == [[-1] * min(columns, 2)] * rows


def test_a_result_larger_than_a_tile(lib):
    ones = scipy.sparse.csr_array(np.ones((1600, 1), np.float32))
    for options in ({}, {"threshold": 1}):
        found = lib.matmul(ones, ones.T, **options)
        assert (found.data == 1).all()
        assert np.array_equal(found.indices, np.tile(np.arange(1600), 1600))


@compiled
def test_tiles_follow_the_work_and_memory_ignores_the_depth():
    """The first rows hold a term that every column has, and the others one that a single column has."""
    lines, depth = 200_000, 2**31 - 1
    own = np.arange(1, lines + 1) * 10_000
    terms = np.where(np.arange(lines) < 2000, 0, own), np.column_stack([0 * own, own]).ravel()
    a, b = (
        Operand(csr_from_parts(np.ones(len(x), np.float32), x, np.arange(lines + 1) * each, (lines, depth)))
        for each, x in enumerate(terms, 1)
    )
    plan = plan_for(validate(a, b, {"transpose_b": True}, 1 << 40))
    assert plan.wide.sharding.nbytes < 3 * b.data.nbytes
    assert max(len(tile.rows) for tile in plan.tiles if tile.rows.stop < 2000) * lines <= plan.tile_entries
    assert len(plan.tiles[-1].rows) > 10_000
