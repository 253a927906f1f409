"""Times rivals in turn within one run, since only such ratios mean anything on a noisy machine."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse

import tilemul
from benchmarks.hardware import THREADS, limits

Call = Callable[[], object]

ROUNDS = 7
_BURST_SECONDS = 0.25


@contextlib.contextmanager
def embedded_at_equal_threads() -> Iterator[tilemul.Embedded]:
    """An embedded client, with NumPy's BLAS on as many threads, whatever the environment says."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(THREADS), tilemul.embedded(THREADS) as tm:
        yield tm


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, and would take cores from the next side."""
    quiet, stop = 0, time.monotonic() + 1
    while quiet < 5 and time.monotonic() < stop:
        time.sleep(0.004)
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
        quiet = quiet + 1 if runnable == 1 else 0


def seconds_of(call: Callable, *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _burst(call: Call, seconds: float) -> float:
    wait_until_idle()
    times, stop = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < stop:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@dataclass(frozen=True)
class Outcome:
    ours: float  # seconds
    peer: str  # the fastest
    theirs: float
    ratios: list[float]  # a round each; above 1, we are faster

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def outcome_of(ours: Sequence[float], peer: str, theirs: Sequence[float]) -> Outcome:
    """An outcome from each side's seconds in each round."""
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    return Outcome(statistics.median(ours), peer, statistics.median(theirs), ratios)


def race(
    ours: Call, peers: Mapping[str, Call], rounds: int = ROUNDS, burst: float = _BURST_SECONDS
) -> Outcome:
    """Every side has been called once before, to check its result."""
    sides = {"ours": ours, **peers}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, call in sides.items():
            times[name].append(_burst(call, burst))
    best = min(peers, key=lambda name: statistics.median(times[name]))
    return outcome_of(times["ours"], best, times[best])


def check(result: object, expected: object, tolerance: float = 1e-4) -> None:
    """Within a share of the largest expected value."""
    result, expected = (np.asarray(values).astype(np.float64) for values in (result, expected))
    assert result.shape == expected.shape, (result.shape, expected.shape)
    error = np.abs(result - expected).max()
    assert error <= tolerance * np.abs(expected).max(), f"a result is off by {error}"


def shown(seconds: float) -> str:
    if seconds < 1e-4:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def heading(title: str) -> None:
    print(f"\n## {title}\n\n| case | Tilemul | against | ratio (range) | goal | of limit |\n{'|---' * 6}|")


def row(case: str, outcome: Outcome, goal: float | None, least_seconds: float | None = None) -> None:
    """`least_seconds` is what the hardware's measured limit would allow."""
    verdict = "" if goal is None else f"{goal:g}x" + ("" if outcome.ratio >= goal else ", **short**")
    cells = [
        case,
        shown(outcome.ours),
        f"{outcome.peer} {shown(outcome.theirs)}",
        f"{outcome.ratio:.2f}x ({min(outcome.ratios):.2f} to {max(outcome.ratios):.2f})",
        verdict,
        "" if least_seconds is None else f"{least_seconds / outcome.ours:.0%}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(
    case: str,
    ours: Call,
    peers: Mapping[str, Call],
    goal: float | None,
    least_seconds: float | None = None,
    tolerance: float = 1e-4,
    rounds: int = ROUNDS,
) -> Outcome:
    result = ours()
    for call in peers.values():
        check(result, call(), tolerance)
    outcome = race(ours, peers, rounds)
    row(case, outcome, goal, least_seconds)
    return outcome


def limit_for(multiply_adds: float, dtype: str, nbytes: float) -> float:
    """The measured limit: so many multiply-adds of this type at peak, or one read of so many bytes."""
    size, best = np.dtype(dtype).itemsize, limits()
    per_second = best.int8_per_second if size == 1 else best.float32_per_second * 4 / max(size, 4)
    return max(2 * multiply_adds / per_second, nbytes / best.bytes_per_second)


def dense_limit(m: int, k: int, n: int, dtype: str) -> float:
    """The least time for a product, or with "int8" for a whole 8-bit scan. It reads the larger operand."""
    return limit_for(m * k * n, dtype, max(m, n) * k * np.dtype(dtype).itemsize)


def sparse_limit(matrix: scipy.sparse.csr_array, columns: int) -> float:
    """The same for a sparse matrix by so many columns. It moves both operands and the result once."""
    dense_bytes = sum(matrix.shape) * columns * matrix.dtype.itemsize
    nbytes = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes + dense_bytes
    return limit_for(matrix.nnz * columns, matrix.dtype.name, nbytes)


def normal(*shape: int, dtype: str = "float32", seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype, copy=False)
