"""This checkout's service against the last release's, each with its own SDK and server, in turns.

The release is installed under build/ from the git history. RELEASE_PYTHON names another installation of it.
"""

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks import real_data, release_cases
from benchmarks.harness import Outcome, heading, row, wait_until_idle

RELEASE = "f7de926"
_ROUNDS = 7


def release_python() -> str:
    if given := os.environ.get("RELEASE_PYTHON"):
        return given
    folder = Path("build", RELEASE).absolute()
    if not (folder / "bin" / "tilemul").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        source = f"git+{Path.cwd().as_uri()}@{RELEASE}"
        subprocess.run([folder / "bin" / "pip", "install", "-q", "-c", "constraints.txt", source], check=True)
    return str(folder / "bin" / "python")


def _race(cases: Iterable[str], goal: float | None, *files: Path) -> None:
    heading(f"Service: against release {RELEASE}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(subprocess.Popen([python, "-P", release_cases.__file__, *files], **pipes))
            for python in (sys.executable, release_python())
        ]

        def ask(side: subprocess.Popen, case: str) -> list[str]:
            wait_until_idle()
            print(case, file=side.stdin)
            return side.stdout.readline().split()

        for case in cases:
            assert ask(sides[0], case)[1] == ask(sides[1], case)[1], f"the bits of {case} differ"
            rounds = [[float(ask(side, case)[0]) for side in sides] for _ in range(_ROUNDS)]
            ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
            row(case, Outcome(ours, "the release", theirs, [old / new for new, old in rounds]), goal)


SUITES = {
    "release": lambda _: _race(release_cases.CASES, None),
    "release_sparse_vector": lambda _: _race(release_cases.VECTOR_CASES, 2.5),
    "release_search": lambda _: _race(release_cases.SEARCH_CASES, None, real_data.embeddings_file()),
}
CONTEXT = contextlib.nullcontext
