"""The scan against the plain product, and its bounds against data that is made to break them."""

import functools

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from tests.workers.tiles import assert_is_stable_sort, bits, kernels, name_of, run
from tilemul._contract.csr import Csr
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._engine.tile import PASSES
from tilemul_workers._operands.norms import Summing, of_dense
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK


def is_on_cpu(kernel):
    return kernel.target.device.name == "cpu"


SCANS = kernels("scan", "distance_scan")
FLOAT_SCHEMES = [
    name
    for name, scheme in SCHEMES.items()
    if scheme.kind == "dense" and scheme.narrow in ("float32", "float64") and "float" in scheme.wide
]
PLAIN = {
    (kernel.scheme.narrow, kernel.scheme.wide, kernel.scheme.differences): kernel
    for kernel in reversed(kernels(*FLOAT_SCHEMES, compiled=True))
    if is_on_cpu(kernel)
}
TYPES = st.sampled_from(sorted({key[:2] for key in PLAIN}))
BY_PREFIX, BY_BYTES, IN_FULL = range(3)


def vectors(kind, random, count, depth):
    lines = random.standard_normal((count, depth))
    if kind == "duplicates":
        return lines[random.integers(0, 1 + count // 9, count)]
    if kind == "near duplicates":
        return lines[random.integers(0, 1 + count // 9, count)] + 1e-6 * lines
    if kind == "wild norms":
        return lines * 10.0 ** random.integers(-42, 19, (count, 1))
    if kind == "one sign, one size":  # the largest sums that the 8-bit kernels can meet
        return np.sign(lines[:, :1]) * (1 + lines / 50)
    if kind == "few directions":
        lines[:, 24:] /= 30
    if kind == "one large coordinate":
        lines[:, 0] = 1000
    if kind == "not finite":
        lines[random.integers(0, count, 6), random.integers(0, depth, 6)] = [np.nan, np.inf, -np.inf] * 2
        lines[random.integers(count)] = 0
    return -np.abs(lines) if kind == "negative" else lines


KINDS = st.sampled_from(
    [
        "plain",
        "few directions",
        "duplicates",
        "near duplicates",
        "wild norms",
        "one large coordinate",
        "not finite",
        "negative",
        "one sign, one size",
    ]
)


@functools.cache
def axes_of(kind, depth, count=32):
    """Any rows will do that together lengthen no vector."""
    if kind == "first":
        return np.eye(count, depth, dtype=np.float16)
    rows = np.random.default_rng(depth).standard_normal((count, depth))
    rows = np.linalg.qr(rows.T)[0].T if kind == "transposed" else rows + (kind == "leaning") * 3 * rows[0]
    return np.float16(0.998 * rows / np.linalg.norm(rows, 2))


def frame_for(kernel, b, axes):
    frame = {"axes": axes} if axes is not None and is_on_cpu(kernel) else {}
    if kernel.scheme.differences:
        frame["centre"] = np.median(np.nan_to_num(np.float64(b[:, ::50]), posinf=0, neginf=0), axis=1)
    return frame


def plain(kernel, a, b, epilogue, **fields):
    return run(PLAIN[a.dtype.name, b.dtype.name, kernel.scheme.differences], a, b, epilogue, **fields)


@pytest.mark.parametrize("kernel", SCANS, ids=name_of)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 999),
    types=TYPES,
    query_kind=KINDS,
    corpus_kind=KINDS,
    depth=st.sampled_from([3, 33, 300]),
    axes=st.sampled_from([None, "first", "transposed"]),
    top=st.builds(TopK, st.sampled_from([1, 5]), st.booleans()),
    steps=st.sets(st.sampled_from(["scale", "bias", "high", "out_dtype"])),
)
def test_the_scan_has_the_plain_products_bits(
    kernel, seed, types, query_kind, corpus_kind, depth, axes, top, steps
):
    random = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        a = vectors(query_kind, random, 1 + seed % 9, depth).astype(types[0])
        b = vectors(corpus_kind, random, 700, depth).astype(types[1]).T
    scale, bias = random.random((2, 1, 700)).astype(a.dtype) + 0.5
    given_steps = {"scale": scale, "bias": bias, "high": 3.0, "out_dtype": np.dtype("bfloat16")}
    chosen = {"out_dtype": a.dtype} | {name: given_steps[name] for name in steps}
    epilogue = Epilogue(**chosen, takes_root=kernel.scheme.differences)
    frame = frame_for(kernel, b, axes_of(axes, depth) if axes and depth > 32 else None)
    found = run(kernel, a, b, epilogue, top_k=top, shard_lines=256, frame=frame)
    assert_is_stable_sort(found, plain(kernel, a, b, epilogue), top)


TIGHT = {"seed": 0, "types": ("float32", "float32"), "axes": None, "exponents": (0, 0), "largest": True}


def tight_lines(kind, random, query, axes, count):
    """Lines for which one step of a bound's proof is an equality, or nearly."""
    depth, signs = len(query), random.choice([-1, 1], (count, 1))
    levels = random.integers(-126, 127, (count, depth)).astype(np.float64)
    levels[:, 0] = 127
    if kind == "along the query":  # so its prefix and its tail are along the query's
        return signs * query * random.uniform(0.5, 2, (count, 1))
    if kind == "exact multiples":
        return signs * query * (1 + random.integers(0, 64, (count, 1)) / 64)
    if kind == "rounded against the query":
        return levels + np.where(np.arange(depth), 0.499 * signs * np.sign(query), 0)
    if kind == "along the query's rounding":
        scale = np.abs(query).max() / 127
        return 127 * signs * np.sign(query - np.round(query / scale) * scale)
    rows = np.float64(axes)
    within = levels @ rows.T @ np.linalg.solve(rows @ rows.T, rows)
    return within if kind == "within the axes" else levels - within


def tight_operands(seed, types, query_kind, kind, depth, axes, exponents):
    """A query, 256 lines, and the axes or None."""
    random, count = np.random.default_rng(seed), 256
    query = vectors(query_kind, random, 1, depth)[0]
    if query_kind == "signs":
        query = np.sign(query) * 0.1
    elif (
        query_kind == "lone spikes"
    ):  # which have exact copies, so that only the float sum's rounding is left
        query = np.where(np.arange(depth) % 32, 0, 127 * (1 + 2.0**-10) * np.sign(query))
    elif query_kind == "only outliers":
        query[1:-2] = 0
    elif query_kind == "outliers":
        query[random.integers(0, depth, 2)] *= 300
    rows = axes_of(axes or "first", depth)
    lines = tight_lines(kind, random, query, rows, count)
    a = (query[None] * 2.0 ** exponents[0]).astype(types[0])
    b = (lines * 2.0 ** (exponents[1] * (types[1] != "float16"))).astype(types[1]).T
    return a, b, axes and rows


TIGHT_CASES = dict(  # noqa: C408 - they are keywords of `given`
    seed=st.integers(0, 999),
    types=TYPES,
    query_kind=st.sampled_from(
        ["plain", "signs", "lone spikes", "outliers", "only outliers", "few directions"]
    ),
    kind=st.sampled_from(
        [
            "along the query",
            "exact multiples",
            "rounded against the query",
            "along the query's rounding",
            "within the axes",
            "across the axes",
        ]
    ),
    depth=st.sampled_from([128, 515]),
    axes=st.sampled_from([None, "first", "transposed", "skew", "leaning"]),
    exponents=st.tuples(*[st.sampled_from([0, 0, 0, -70, -20, 12])] * 2),
    largest=st.booleans(),
)


@pytest.mark.parametrize("kernel", SCANS, ids=name_of)
@settings(max_examples=60)
@given(**TIGHT_CASES)
@example(**TIGHT | {"query_kind": "lone spikes", "kind": "exact multiples", "depth": 2048})
@example(**TIGHT | {"query_kind": "only outliers", "kind": "rounded against the query", "depth": 128})
def test_no_score_beats_its_bound(kernel, seed, types, query_kind, kind, depth, axes, exponents, largest):
    """A bias makes some scores exactly the threshold. Each is lost if its bound is short by a single bit."""
    a, b, rows = tight_operands(seed, types, query_kind, kind, depth, axes, exponents)
    roots = {"takes_root": kernel.scheme.differences}
    scores, is_tight = plain(kernel, a, b, Epilogue(a.dtype, **roots)), np.arange(256) % 32 == seed % 32
    bias = np.where(is_tight, -scores, -1e30 if largest else 1e30).astype(a.dtype)
    found = run(
        kernel,
        a,
        b,
        Epilogue(a.dtype, bias=bias, **roots),
        top_k=Threshold(0.0, largest),
        shard_lines=128,
        frame=frame_for(kernel, b, rows),
    )
    assert found["indices"].tolist() == np.flatnonzero(is_tight).tolist()
    assert not is_on_cpu(kernel) or found[PASSES][BY_PREFIX if axes else BY_BYTES] == 256


def drawn_epilogue(random, a, b, steps, *, is_distance):
    def channel(spread):
        shape = [(1, 1), (1, b.shape[1])][random.integers(2)]
        return (random.uniform(0.5, 2, shape) * 2.0 ** random.choice([0, 0, -spread, spread])).astype(a.dtype)

    fields = {"out_dtype": a.dtype, "takes_root": is_distance}
    if "scale" in steps:
        fields["scale"] = channel(random.choice([10, 28, 40]))
    if "bias" in steps:
        fields["bias"] = channel(random.choice([10, 24, 70])) * a.dtype.type(random.choice([-1, 1]))
    if "clamp" in steps:
        fields["low" if random.integers(2) else "high"] = 0.5
    if "out_dtype" in steps:
        fields["out_dtype"] = np.dtype(random.choice(["float16", "bfloat16", "float32", "float64"]))
    if "cosine" in steps and not is_distance:
        rows, columns = (of_dense(x.astype(a.dtype), Summing(a.dtype.name, True)) for x in (a, b.T))
        if rows.shifts is None and columns.shifts is None:
            fields |= {"row_norm": rows.inverses[None], "column_norm": columns.inverses[None]}
            fields |= {"row_self": rows.selves[None], "column_self": columns.selves[None]}
    return Epilogue(**fields)


@pytest.mark.parametrize("kernel", [*filter(is_on_cpu, SCANS)], ids=name_of)
@settings(max_examples=100)
@given(**TIGHT_CASES, steps=st.sets(st.sampled_from(["scale", "bias", "clamp", "out_dtype", "cosine"])))
def test_the_screen_passes_a_score_that_is_exactly_the_threshold(kernel, largest, steps, **case):
    """All other columns are excluded, so the scan has too few candidates to give up."""
    a, b, rows = tight_operands(**case)
    epilogue = drawn_epilogue(
        np.random.default_rng(case["seed"]), a, b, steps, is_distance=kernel.scheme.differences
    )
    scores, frame = plain(kernel, a, b, epilogue)[0], frame_for(kernel, b, rows)
    for column in (case["seed"] % 256, (case["seed"] + 100) % 256):
        others = np.delete(np.arange(256, dtype=np.int32), column)
        mask = Mask(exclude=Csr(np.ones(255, bool), others, np.array([0, 255]), (1, 256)))
        threshold = Threshold(float(scores[column]), largest)
        found = run(kernel, a, b, epilogue, top_k=threshold, shard_lines=256, frame=frame, mask=mask)
        assert found["indices"].tolist() == [column]
        assert found[PASSES][BY_PREFIX if case["axes"] else BY_BYTES] == 256


@pytest.mark.parametrize("kernel", [*filter(is_on_cpu, kernels("scan"))], ids=name_of)
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("query_kind", "corpus_kind", "axes", "chosen"),
    [
        ("few directions", "few directions", "first", BY_PREFIX),
        ("plain", "plain", "first", BY_BYTES),
        ("plain", "plain", None, BY_BYTES),
        ("one large coordinate", "plain", None, BY_BYTES),
        ("plain", "one large coordinate", "first", IN_FULL),
    ],
)
def test_most_scores_take_the_cheapest_pass_that_prunes(kernel, rows, query_kind, corpus_kind, axes, chosen):
    random = np.random.default_rng(0)
    a, b = (
        np.float32(vectors(query_kind, random, rows, 128)),
        np.float32(vectors(corpus_kind, random, 8000, 128)).T,
    )
    b[0] *= 1 if query_kind != "one large coordinate" else 0.02  # or that coordinate alone would decide
    a[:, 0] *= corpus_kind != "one large coordinate"
    frame = frame_for(kernel, b, axes and axes_of(axes, 128))
    found = run(kernel, a, b, Epilogue(a.dtype), top_k=TopK(3), shard_lines=4000, frame=frame, threads=1)
    assert_is_stable_sort(found, plain(kernel, a, b, Epilogue(a.dtype)), TopK(3))
    assert found[PASSES].sum() == rows * 8000
    assert found[PASSES][chosen] > (0.97 if chosen == IN_FULL else 0.8) * rows * 8000


@pytest.mark.parametrize("kernel", [*filter(is_on_cpu, SCANS)], ids=name_of)
@pytest.mark.parametrize("case", ["a query of NaN", "ties at a clamp", "a bias by column", "a tiny scale"])
def test_what_the_screen_cannot_rule_out_does_not_end_the_scan(kernel, case):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((100, 128), np.float32), random.standard_normal((128, 8000), np.float32)
    a[0] *= np.nan if case == "a query of NaN" else 1
    steps = {
        "ties at a clamp": {"high": 6.0},
        "a bias by column": {"bias": random.standard_normal((1, 8000), np.float32)},
        "a tiny scale": {"scale": np.float32([[1e-10]])},
    }.get(case, {})
    epilogue = Epilogue(a.dtype, takes_root=kernel.scheme.differences, **steps)
    found = run(
        kernel, a, b, epilogue, top_k=TopK(3), shard_lines=4000, frame=frame_for(kernel, b, None), threads=1
    )
    order = np.argsort(-plain(kernel, a, b, epilogue), axis=1, kind="stable")
    assert found["indices"].tolist() == order[:, :3].tolist()
    assert found[PASSES][BY_BYTES] > 0.8 * 100 * 8000


@pytest.mark.parametrize("kernel", [*filter(is_on_cpu, kernels(*FLOAT_SCHEMES))], ids=name_of)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 5, 3), (7, 532, 700), (31, 260, 333), (60, 257, 90)]
)
def test_a_full_product_reads_a_scans_originals(kernel, rows, depth, columns):
    random, scheme = np.random.default_rng(0), kernel.scheme
    a = random.standard_normal((rows, depth)).astype(scheme.narrow)
    b = random.standard_normal((depth, columns)).astype(scheme.wide)
    frame = {"centre": np.zeros(depth)} if scheme.differences else {"centre": None}
    epilogue = Epilogue(a.dtype, takes_root=scheme.differences)
    for transposed in (False, True):
        from_rows = run(kernel, a, b, epilogue, shard_lines=512, frame=frame, transposed=transposed)
        assert bits(from_rows) == bits(run(kernel, a, b, epilogue, transposed=transposed))
