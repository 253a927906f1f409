"""Looks for shapes at which speed falls away: a sweep of rows, awkward sizes, transposes, and growth."""

import time
from pathlib import Path

import numpy as np
import psutil

import tilemul
from benchmarks.harness import check, compare, heading, normal, race, shown
from benchmarks.memory import proc_bytes

PLOT = Path("build/rows.png")
ROWS = [
    *range(1, 10),
    12,
    13,
    16,
    17,
    24,
    31,
    32,
    48,
    63,
    64,
    65,
    96,
    127,
    128,
    129,
    192,
    255,
    256,
    257,
    384,
    511,
    512,
]


def rows(tm: tilemul.Client) -> None:
    from matplotlib.figure import Figure

    weights = normal(4096, 4096, seed=1)
    stored, outcomes = tm.put(weights), []
    for count in ROWS:
        x = normal(count, 4096)
        check(x @ stored, x @ weights)
        outcomes.append(race(lambda x=x: x @ stored, {"NumPy": lambda x=x: x @ weights}, 3))
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="rows", ylabel="milliseconds")
    axes.plot(ROWS, [outcome.ours * 1e3 for outcome in outcomes], "o-", ms=3, label="Tilemul, through HTTP")
    axes.plot(ROWS, [outcome.theirs * 1e3 for outcome in outcomes], "s-", ms=3, label="NumPy, in process")
    axes.set_xticks([1, 2, 4, 8, 16, 32, 64, 128, 256, 512], [1, 2, 4, 8, 16, 32, 64, 128, 256, 512])
    axes.set_yticks([1, 3, 10, 30, 100], [1, 3, 10, 30, 100])
    axes.set_title("float32 rows x 4096 x 4096 (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    ratios = ", ".join(
        f"{count}: {outcome.ratio:.2f}x" for count, outcome in zip(ROWS, outcomes, strict=True)
    )
    print(f"\n## Rows x 4096 x 4096 through HTTP, against NumPy in process\n\n{ratios}\n\nPlotted in {PLOT}.")


def awkward(tm: tilemul.Client) -> None:
    heading("Awkward shapes through HTTP, both operands stored")
    cases = [(size, size, size, "") for size in (2047, 2048, 2049)]
    cases += [(2048, 2048, 2048, flips) for flips in ("a", "b", "ab")] + [(64, 4_000_000, 64, "")]
    for m, k, n, flips in cases:
        a, b = normal(m, k), normal(k, n, seed=1)
        stored = tm.put(a), tm.put(b)
        left, right, a, b = (
            x.T if name in flips else x for name, x in zip("abab", (*stored, a, b), strict=True)
        )
        case = f"{m} x {k:,} x {n}" + (f", {' and '.join(flips)} transposed" if flips else "")
        compare(
            case,
            lambda left=left, right=right: left @ right,
            {"NumPy in process": lambda a=a, b=b: a @ b},
            None,
            rounds=5,
        )
        for matrix in stored:
            matrix.delete()


def growth(_: tilemul.Client) -> None:
    print("\n## Ten times the size\n\n| product | warm time | growth of the server's PSS |\n|---|---|---|")
    for m, k, n in [(64, 4096, 8192), (64, 4096, 81_920), (64, 40_960, 8192), (640, 4096, 8192)]:
        before = set(psutil.Process().children(recursive=True))
        with tilemul.local() as tm:
            server = set(psutil.Process().children(recursive=True)) - before

            def used(server=server) -> int:
                return sum(proc_bytes(process.pid, "smaps_rollup", "Pss") for process in server)

            idle, x, stored, times = used(), normal(m, k), tm.put(normal(k, n, seed=1)), []
            for _round in range(6):
                start = time.perf_counter()
                x @ stored
                times.append(time.perf_counter() - start)
            print(
                f"| {m} x {k:,} x {n:,} | {shown(np.median(times[1:]))} | {(used() - idle) >> 20:,} MiB |",
                flush=True,
            )


SUITES = {suite.__name__: suite for suite in (rows, awkward, growth)}
CONTEXT = tilemul.local
