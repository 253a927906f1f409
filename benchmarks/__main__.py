"""Runs the comparisons and prints Markdown tables. Nothing else should be running."""

import argparse
import os
import subprocess
import sys

from benchmarks import (
    any_k,
    changing,
    cliffs,
    collection,
    crowds,
    engine,
    large_json,
    library,
    models,
    narrow,
    overhead,
    prepared,
    quantized,
    retrieval,
    searching,
    selecting,
    service,
    sparse_pairs,
    sweep,
    tables,
)
from benchmarks.hardware import description

GROUPS = {
    "prepared": prepared,
    "sweep": sweep,
    "library": library,
    "crowds": crowds,
    "engine": engine,
    "narrow": narrow,
    "quantized": quantized,
    "models": models,
    "searching": searching,
    "any_k": any_k,
    "selecting": selecting,
    "sparse_pairs": sparse_pairs,
    "service": service,
    "overhead": overhead,
    "collections": collection,
    "retrieval": retrieval,
    "changing": changing,
    "cliffs": cliffs,
    "text": tables,
    "json": large_json,
}
_SETTINGS = {"haswell": {"OPENBLAS_CORETYPE": "Haswell"}}  # OpenBLAS picks its kernel as it loads


def main() -> None:
    names = [*GROUPS, *(name for group in GROUPS.values() for name in group.SUITES)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(names)}; all by default")
    parser.add_argument(
        "--bare", action="store_true", help="run the suites in this process, with no preamble"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"unknown suites: {', '.join(unknown)}")
    if not arguments.bare:
        print(description(), flush=True)
    for group_name, group in GROUPS.items():
        for name, suite in group.SUITES.items():
            if arguments.suites and not {group_name, name} & set(arguments.suites):
                continue
            if arguments.bare:
                with group.CONTEXT() as context:
                    suite(context)
            else:  # a process each, so that no rival's threads or memory outlast its suite
                command = [sys.executable, "-m", "benchmarks", "--bare", name]
                subprocess.run(command, env=os.environ | _SETTINGS.get(name, {}), check=True)


if __name__ == "__main__":
    main()
