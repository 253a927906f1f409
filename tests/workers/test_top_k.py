import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.tiles import bits, kernels, name_of, run
from tilemul_workers._engine.native_jobs import ScanJob
from tilemul_workers._product.epilogue import Epilogue
from tilemul_workers._product.top_k import TopK

SCANS = kernels("scan")
PLAIN = {
    (kernel.scheme.narrow, kernel.scheme.wide): kernel
    for kernel in reversed(kernels("f32", "f32_f16", "f32_bf16", "f64", "f64_f32", compiled=True))
}


def assert_is_stable_sort(found, full, top):
    sign = -1 if top.largest else 1
    rows = (full if full.dtype.kind in "iu" else full.astype(np.float64)).tolist()
    order = [
        sorted(range(len(row)), key=lambda at: (True, 0) if row[at] != row[at] else (False, sign * row[at]))[
            : top.k
        ]
        for row in rows
    ]
    assert found["indices"].tolist() == order
    assert bits(found["values"]) == bits(np.take_along_axis(full, np.array(order), axis=1))


@pytest.mark.parametrize("kernel", kernels("f32", "f64", "u8_s8", "i64"), ids=name_of)
@settings(max_examples=40)
@given(
    data=st.data(),
    m=st.integers(1, 40),
    n=st.integers(1, 200),
    k=st.sampled_from([1, 2, 7, 300]),
    largest=st.booleans(),
    transposed=st.booleans(),
)
def test_top_k_is_a_stable_sort_of_the_product(kernel, data, m, n, k, largest, transposed):
    random, top = np.random.default_rng([m, n]), TopK(k, largest)
    a = random.integers(0, 3, (m, 4)).astype(kernel.scheme.narrow)
    b = random.integers(-3, 2, (4, n)).astype(kernel.scheme.wide)
    if b.dtype.kind == "f":
        b[0, ::5], b[1, 1::11] = np.nan, -np.inf
        out = data.draw(st.sampled_from(["float16", "bfloat16", "float32", "float64"]))
        epilogue = Epilogue(np.dtype(out), scale=random.choice([-1, 1], (1, n)).astype(b.dtype))
    else:
        out = data.draw(
            st.sampled_from([f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64)])
        )
        epilogue = Epilogue(np.dtype(out), True, scale=random.choice([1, -40, 1e30], (1, n)))
    full = run(kernel, a, b, epilogue, transposed=transposed)
    assert_is_stable_sort(run(kernel, a, b, epilogue, transposed=transposed, top_k=top, threads=3), full, top)


@pytest.mark.parametrize("kernel", kernels("f32"), ids=name_of)
def test_padding_never_beats_negative_scores(kernel):
    found = run(kernel, np.float32([[1]]), np.float32([[-7, -2, -5]]), top_k=TopK(2))
    assert (found["values"].tolist(), found["indices"].tolist()) == ([[-2, -5]], [[1, 2]])


@pytest.mark.parametrize("kernel", kernels("f32", compiled=True), ids=name_of)
@pytest.mark.parametrize("largest", [True, False])
def test_rows_that_rise_fall_or_never_change(kernel, largest):
    a = np.float32([[1, 0], [-1, 0], [0, 0], [0, 1], [0, np.inf], [0, -np.inf], [np.nan, 0]])
    b, top = np.float32([np.arange(900), np.ones(900)]), TopK(3, largest)
    assert_is_stable_sort(run(kernel, a, b, top_k=top, traversal="hilbert"), run(kernel, a, b), top)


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
    if kind == "one large coordinate":
        lines[:, 0] = 1000
    if kind == "not finite":
        lines[random.integers(0, count, 6), random.integers(0, depth, 6)] = [np.nan, np.inf, -np.inf] * 2
        lines[random.integers(count)] = 0
    return -np.abs(lines) if kind == "negative" else lines


KINDS = st.sampled_from(
    [
        "plain",
        "duplicates",
        "near duplicates",
        "wild norms",
        "one large coordinate",
        "not finite",
        "negative",
        "one sign, one size",
    ]
)


@pytest.mark.parametrize("kernel", SCANS, ids=name_of)
@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    types=st.sampled_from(sorted(PLAIN)),
    query_kind=KINDS,
    corpus_kind=KINDS,
    depth=st.sampled_from([3, 33, 300]),
    top=st.builds(TopK, st.sampled_from([1, 5]), st.booleans()),
    steps=st.sets(st.sampled_from(["scale", "bias", "high", "out_dtype"])),
)
def test_the_8_bit_scan_has_the_plain_scans_bits(
    kernel, seed, types, query_kind, corpus_kind, depth, top, steps
):
    random = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        a = vectors(query_kind, random, 1 + seed % 9, depth).astype(types[0])
        b = vectors(corpus_kind, random, 700, depth).astype(types[1]).T
    scale, bias = random.random((2, 1, 700)).astype(a.dtype) + 0.5
    given_steps = {"scale": scale, "bias": bias, "high": 3.0, "out_dtype": np.dtype("bfloat16")}
    epilogue = Epilogue(**{"out_dtype": a.dtype} | {name: given_steps[name] for name in steps})
    found = run(kernel, a, b, epilogue, top_k=top, shard_lines=256)
    assert_is_stable_sort(found, run(PLAIN[types], a, b, epilogue), top)


@pytest.mark.parametrize("kernel", SCANS, ids=name_of)
@pytest.mark.parametrize(("kind", "gives_up"), [("plain", False), ("one large coordinate", True)])
def test_the_scan_gives_up_only_when_its_bounds_prune_little(kernel, kind, gives_up, monkeypatch):
    calls, plainly = [], ScanJob._scan_plainly
    monkeypatch.setattr(ScanJob, "_scan_plainly", lambda *arguments: calls.append(1) or plainly(*arguments))
    random = np.random.default_rng(0)
    a, b = np.float32(vectors(kind, random, 3, 64)), np.float32(vectors(kind, random, 4000, 64)).T
    found = run(kernel, a, b, Epilogue(a.dtype), top_k=TopK(3), shard_lines=1024)
    assert_is_stable_sort(found, run(PLAIN["float32", "float32"], a, b), TopK(3))
    assert bool(calls) == gives_up
