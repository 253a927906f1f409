"""The kernels of sparse times sparse, on tiles that are built by hand."""

import numpy as np
import pytest
import scipy.sparse

from tests.sparse_pairs import cosine_steps, exact_scores, skewed
from tests.workers.tiles import bits, kernels, name_of
from tests.workers.unpacking import unpack_shard
from tilemul._contract.csr import Csr
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import CsrRows, ShardLayout, pack_shard
from tilemul_workers._engine.tile import Tile, TileTooFull
from tilemul_workers._ops.epilogue import Epilogue, SumOverflowError
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK

PLAIN = kernels("postings_f32", "postings_f64", "postings_i64", compiled=True)
PRUNED = kernels("pruned_f32", "pruned_f64")


def packed(form, dtype, lines):
    layout = ShardLayout(form, dtype, *lines.shape, nonzeros=lines.nnz)
    rows = CsrRows(lines.data, lines.indices.astype(np.int32), lines.indptr.astype(np.int64))
    return layout, pack_shard(layout, rows)


def run(kernel, a, b, kind, *, shard_lines=10**6, cosine=False, **fields):
    """The tile's output, and how many pairs were scored."""
    scheme, epilogue = kernel.scheme, Epilogue(a.dtype, integer_sums=a.dtype.kind == "i")
    form = "unit_ranked" if cosine and scheme.kind == "pruned" else scheme.forms[1]
    if cosine:
        epilogue = Epilogue(a.dtype, **cosine_steps(a, b, a.dtype))
    starts = range(0, b.shape[0], shard_lines)
    wide, shards = zip(*(packed(form, scheme.wide, b[at : at + shard_lines]) for at in starts), strict=True)
    narrow, rows = packed("csr", scheme.narrow, a)
    ranges = range(a.shape[0]), range(b.shape[0])
    tile = Tile(scheme.name, narrow, wide, *ranges, epilogue, output_kind=kind, expected_seconds=1, **fields)
    job = Engine(2, frozenset({kernel.feature})).bind(tile, shards)
    return job.run(tile, [rows, *shards]), int(job.scored[0])


def check(kernel, a, b, kinds, *, cosine=False, mask=None, **fields):
    """Gives the greatest share of the candidates that any of these kinds scored."""
    scores, shared = exact_scores(a, b, {"metric": "cosine"} if cosine else {})
    allowed, most = shared & mask.allowed(*shared.shape) if mask else shared, 0
    for kind in kinds:
        found, scored = run(kernel, a, b, kind, cosine=cosine, mask=mask, **fields)
        for name, expected in kind.select(scores, allowed).items():
            assert bits(found[name]) == bits(expected), (kind, name)
        most = max(most, scored / shared.sum())
    return most


def spread(lines, step):
    """The same lines, with empty ones between."""
    indptr = np.append(np.repeat(lines.indptr[:-1], step), lines.nnz)
    return scipy.sparse.csr_array((lines.data, lines.indices, indptr), (len(indptr) - 1, lines.shape[1]))


@pytest.mark.parametrize("kernel", PLAIN + PRUNED, ids=name_of)
@pytest.mark.parametrize(("depth", "shard_lines"), [(60, 1000), (60, 37), (2**31 - 1, 90)])
def test_selections_are_exact(kernel, depth, shard_lines):
    random, dtype = np.random.default_rng(shard_lines), kernel.scheme.wide
    kinds = TopK(1), TopK(4, threshold=1), TopK(150), Threshold(None), Threshold(2)
    kinds += (TopK(3, largest=False), Threshold(1, largest=False)) * (kernel in PLAIN)
    for values in ("ties", "normal" if kernel in PRUNED else "special"):
        a, b = (skewed(random, lines, depth, 5, dtype, values) for lines in (12, 150))
        ruled_out = Csr(np.ones(12, bool), np.arange(12, dtype=np.int32) * 9, np.arange(13), (12, 150))
        mask = Mask((random.random(150) < 0.8,), None, ruled_out, np.arange(12) * 13, np.arange(12) * 14)
        check(kernel, a, b, kinds, shard_lines=shard_lines, mask=mask if values == "ties" else None)
    if dtype != "int64":
        check(kernel, a, b, [TopK(3), Threshold(0.5)], shard_lines=shard_lines, cosine=True)


@pytest.mark.parametrize("kernel", PLAIN, ids=name_of)
@pytest.mark.parametrize(("lines", "step"), [(9000, 1), (1500, 25), (700, 500)])
def test_rows_that_cover_the_lines_thickly_or_thinly(kernel, lines, step):
    random = np.random.default_rng(step)
    a, b = (skewed(random, count, 60, 4, kernel.scheme.wide, "ties") for count in (4, lines))
    sums, shared = exact_scores(a, b, {}, fused=False)
    found, _ = run(kernel, a, spread(b, step), Threshold(None))
    assert np.array_equal(found["indptr"][1:], shared.sum(axis=1).cumsum())
    assert np.array_equal(found["indices"], np.nonzero(shared)[1] * step + step - 1)
    assert np.array_equal(found["data"], sums[shared])


@pytest.mark.parametrize("kernel", kernels("pruned_f32"), ids=name_of)
def test_pruning_scores_few_of_the_candidates(kernel):
    random = np.random.default_rng(0)
    b = skewed(random, 3000, 400, 8, "float32", "positive", vocabulary=400)
    assert check(kernel, b[:20], b, [TopK(3), Threshold(0.9)], cosine=True) < 0.1
    assert check(kernel, b[:20], b, [TopK(3)]) < 0.1


@pytest.mark.parametrize("kernel", kernels("pruned_f32"), ids=name_of)
@pytest.mark.parametrize("cosine", [False, True])
def test_a_row_whose_bounds_skip_nothing_goes_by_its_sums(kernel, cosine):
    """Every score is negative, and so under every bound of absolute values."""
    random = np.random.default_rng(0)
    a, b = (skewed(random, n, 60, 8, "float32", sign) for n, sign in ((9, "negative"), (3000, "positive")))
    a, b = (lines[lines.sum(axis=1) != 0] for lines in (a, b))
    assert check(kernel, a, b, [TopK(3)], cosine=cosine) < 0.7


@pytest.mark.parametrize("kernel", kernels("pruned_f32"), ids=name_of)
def test_pruning_with_very_long_lines_and_extreme_sizes(kernel):
    random = np.random.default_rng(0)
    short, long = (skewed(random, 30, 400, terms, "float32", vocabulary=400) for terms in (3, 3000))
    lines = scipy.sparse.vstack([short, long[:12]], format="csr")
    for exponents in (0, random.choice([-36, 0, 36], lines.nnz)):
        lines.data = np.ldexp(np.sign(lines.data) * np.abs(lines.data).clip(0.1), exponents)
        for cosine in (False, True):
            check(kernel, lines, lines, [TopK(2), Threshold(2.0**-70), Threshold(1)], cosine=cosine)


@pytest.mark.parametrize("kernel", kernels("postings_f32", "pruned_f32", compiled=True), ids=name_of)
def test_a_tile_that_finds_too_much_says_so(kernel):
    ones = scipy.sparse.csr_array(np.ones((40, 1), np.float32))
    assert len(run(kernel, ones, ones, Threshold(1), most_entries=1600)[0]["data"]) == 1600
    with pytest.raises(TileTooFull):
        run(kernel, ones, ones, Threshold(1), most_entries=1599)


@pytest.mark.parametrize("kernel", kernels("postings_i64", compiled=True), ids=name_of)
@pytest.mark.parametrize("step", [1, 1000])
def test_an_overflow_is_reported(kernel, step):
    large = scipy.sparse.csr_array(np.full((1, 8), -(2**63)))
    with pytest.raises(SumOverflowError):
        run(kernel, large, spread(large, step), Threshold(None))


@pytest.mark.parametrize("form", ["postings", *(["ranked", "unit_ranked"] if PRUNED else [])])
@pytest.mark.parametrize("depth", [60, 2**31 - 1])
def test_a_shard_gives_its_lines_back(form, depth):
    lines = skewed(np.random.default_rng(0), 50, depth, 5, "float32")
    terms, listed, values = unpack_shard(*packed(form, "float32", lines))
    order, entries = np.lexsort((terms, listed)), lines.tocoo()
    assert (listed[order].tolist(), terms[order].tolist()) == (entries.row.tolist(), entries.col.tolist())
    assert bits(values[order]) == bits(entries.data)
