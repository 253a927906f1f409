"""Races seeded random products against the plain NumPy spelling of each, and prints where we do worst.

NumPy has no BLAS for float16 or integers, so those types are drawn smaller.
A case's line starts with its seed. To pick some: `SEEDS="70 184" python -m benchmarks sweep`.
"""

import math
import os
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilemul
from benchmarks.hardware import THREADS
from benchmarks.harness import (
    Call,
    Outcome,
    check,
    embedded_at_equal_threads,
    heading,
    outcome_of,
    row,
    seconds_of,
    shown,
    wait_until_idle,
)

_CASES = 200
_GROUP = 25  # cases that take their turn together, since each change of side waits for idle threads
_ROUNDS = 3
_BURST_SECONDS = 0.015
_LONG_SECONDS = 100e-6
_MOST_VALUES = 2**23  # in a case's operands and results


@dataclass(frozen=True)
class _Type:
    share: float  # of the cases
    result: str
    most_multiply_adds: int
    tolerance: float


_TYPES = {
    "float32": _Type(0.4, "float32", 2**29, 1e-4),
    "float64": _Type(0.2, "float64", 2**28, 1e-10),
    "float16": _Type(0.14, "float16", 2**22, 1e-2),
    "int8": _Type(0.14, "int32", 2**23, 0),
    "int32": _Type(0.12, "int64", 2**23, 0),
}
_FORMS = {"matrices": 0.4, "vector first": 0.12, "vector second": 0.08, "3-D rows": 0.2, "stacks": 0.2}
_OPTION_SHARES = {"bias": 0.35, "clamp": 0.3, "scale": 0.2, "top_k": 0.2}


@dataclass(frozen=True)
class _Case:
    """One operand against each of `count` matrices in turn. They are `b`, or `a` if `b` is a vector."""

    seed: int
    dtype: str
    a_shape: tuple[int, ...]
    b_shape: tuple[int, ...]
    transposed: str  # "a", "b" or both: the operands that are transposed views
    options: tuple[str, ...]
    stored: bool  # the matrices
    count: int

    def __str__(self) -> str:
        a, b = (" x ".join(map(str, shape)) for shape in (self.a_shape, self.b_shape))
        words = [f"{self.seed}: {self.dtype} ({a}) @ ({b})", *(f"`{name}`" for name in self.options)]
        words += [f"{name} transposed" for name in self.transposed]
        words.append("stored" if self.stored else "not stored")
        return ", ".join(words + ([f"{self.count} matrices"] if self.count > 1 else []))


def _draw(seed: int) -> _Case:
    random = np.random.default_rng(seed)

    def size(low: int, high: int) -> int:
        return int(math.exp(random.uniform(math.log(low), math.log(high + 1))))

    dtype = str(random.choice(list(_TYPES), p=[each.share for each in _TYPES.values()]))
    form = random.choice(list(_FORMS), p=list(_FORMS.values()))
    room = 0
    while not room:  # shapes are drawn until at least one product fits the limits
        m, k, n, batch = size(1, 2048), size(4, 4096), size(4, 32_768), size(2, 128)
        a_shape, b_shape, results = {
            "matrices": ((m, k), (k, n), m * n),
            "vector first": ((k,), (k, n), n),
            "vector second": ((n, k), (k,), n),
            "3-D rows": ((batch, m, k), (k, n), batch * m * n),
            "stacks": ((batch, m, k), (batch, k, n), batch * m * n),
        }[form]
        values = math.prod(a_shape) + math.prod(b_shape) + results
        room = min(_TYPES[dtype].most_multiply_adds // (results * k), _MOST_VALUES // values)
    options = [name for name, share in _OPTION_SHARES.items() if random.random() < share]
    if form == "vector second":  # it has no columns to select from
        options = [name for name in options if name != "top_k"]
    shapes = {"a": a_shape, "b": b_shape}
    transposed = "".join(name for name, shape in shapes.items() if random.random() < 0.3 and len(shape) > 1)
    stored, count = random.random() < 0.6, min(room, size(2, 500)) if random.random() < 0.3 else 1
    return _Case(seed, dtype, a_shape, b_shape, transposed, tuple(options), stored, count)


def _values(random: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(shape, np.float32).astype(dtype)
    bound = 128 if dtype == "int8" else 1000
    return random.integers(-bound, bound, shape, dtype)


def _options(case: _Case, random: np.random.Generator) -> dict[str, Any]:
    columns, result = case.b_shape[-1] if len(case.b_shape) > 1 else 1, _TYPES[case.dtype].result
    options = {}
    if "scale" in case.options:
        options["scale"] = 0.125
        if result.startswith("int"):  # dequantized
            result = options["out_dtype"] = "float32"
    if "bias" in case.options:
        options["bias"] = _values(random, (columns,), result)
    if "clamp" in case.options:
        options["clamp"] = (0, None)
    if "top_k" in case.options:
        options["top_k"] = min(columns, int(random.choice([1, 10, 100])))
    return options


def _in_numpy(a: np.ndarray, b: np.ndarray, dtype: np.dtype, options: dict[str, Any]) -> Any:
    """The same work as `matmul` with these options. The product is summed into `dtype`."""
    y = a @ b if a.dtype == dtype else np.matmul(a, b, dtype=dtype)
    if "out_dtype" in options:
        y = y.astype(options["out_dtype"])
    if "scale" in options:
        y *= options["scale"]
    if "bias" in options:
        y += options["bias"]
    if "clamp" in options:
        np.maximum(y, options["clamp"][0], out=y)
    if "top_k" not in options:
        return y
    k = options["top_k"]
    best = y.argmax(-1, keepdims=True) if k == 1 else np.argpartition(y, -k)[..., -k:]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(y, best, -1)), -1)
    return np.take_along_axis(y, best, -1), best


def _sides(tm: tilemul.Client, case: _Case) -> tuple[Call, Call]:
    """Our call and NumPy's, after a check that they agree."""
    random, kind = np.random.default_rng(case.seed), _TYPES[case.dtype]

    def operand(name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = _values(random, shape, case.dtype)
        return np.ascontiguousarray(values.mT).mT if name in case.transposed else values

    shapes, (other, matrix) = {"a": case.a_shape, "b": case.b_shape}, "ab" if len(case.b_shape) > 1 else "ba"
    shared = operand(other, shapes[other])
    arrays = [operand(matrix, shapes[matrix]) for _ in range(case.count)]
    options, dtype = _options(case, random), np.dtype(kind.result)
    given, our_options = arrays, options
    if case.stored and matrix in case.transposed:
        given, our_options = [tm.put(each.mT) for each in arrays], options | {f"transpose_{matrix}": True}
    elif case.stored:
        given = [tm.put(each) for each in arrays]
    our_pairs, pairs = (
        [(shared, each) if matrix == "b" else (each, shared) for each in side] for side in (given, arrays)
    )

    def ours() -> list[Any]:
        return [tm.matmul(a, b, **our_options) for a, b in our_pairs]

    def theirs() -> list[Any]:
        return [_in_numpy(a, b, dtype, options) for a, b in pairs]

    tolerance = 1e-6 if "out_dtype" in options else kind.tolerance
    unselected = {name: value for name, value in options.items() if name != "top_k"}
    for result, expected, (a, b) in zip(ours(), theirs(), pairs, strict=True):
        if "top_k" in options:  # NumPy breaks ties as it likes, so our columns are checked by their scores
            (result, columns), expected = result, expected[0]
            check(np.take_along_axis(_in_numpy(a, b, dtype, unselected), columns, -1), expected, tolerance)
        check(result, expected, tolerance)
    return ours, theirs


def _median_seconds(call: Call) -> float:
    times, stop = [], time.perf_counter() + _BURST_SECONDS
    while len(times) < 3 or time.perf_counter() < stop:
        times.append(seconds_of(call))
    return statistics.median(times)


def _race(cases: list[_Case]) -> dict[_Case, Outcome]:
    """Each case's outcome, with the times of one product."""
    times = np.empty((len(cases), 2, _ROUNDS))
    with tilemul.embedded(THREADS) as tm:
        sides = [_sides(tm, case) for case in cases]
        for turn, side in np.ndindex(_ROUNDS, 2):
            wait_until_idle()
            times[:, side, turn] = [_median_seconds(calls[side]) for calls in sides]
    return {
        case: outcome_of(ours / case.count, "NumPy", theirs / case.count)
        for case, (ours, theirs) in zip(cases, times, strict=True)
    }


def _print_worst(title: str, outcomes: dict[_Case, Outcome]) -> None:
    median = statistics.median(outcome.ratio for outcome in outcomes.values())
    heading(f"Sweep: the worst ten of {len(outcomes)} {title}, whose median is {median:.2f}x")
    for case in sorted(outcomes, key=lambda case: outcomes[case].ratio)[:10]:
        row(str(case), outcomes[case], None)


def sweep(_: tilemul.Client) -> None:
    seeds = os.environ.get("SEEDS", "").split() or range(_CASES)
    cases, outcomes = [_draw(int(seed)) for seed in seeds], {}
    for start in range(0, len(cases), _GROUP):
        outcomes |= _race(cases[start : start + _GROUP])
    _print_worst("cases", outcomes)
    if long := {case: outcome for case, outcome in outcomes.items() if outcome.theirs > _LONG_SECONDS}:
        _print_worst(f"cases that take NumPy over {shown(_LONG_SECONDS)}", long)


SUITES = {"sweep": sweep}
CONTEXT = embedded_at_equal_threads
