"""Checks the GPU device. See docs/gpu.md.

Without a GPU: compiles every kernel with NVRTC, and runs the tests on the emulator, under the sanitizers.
With --card: runs the same tests on a real GPU, some under compute-sanitizer, and then the benchmark. That
needs neither Ray nor a network.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A sanitizer writes its report as it ends the process, so pytest must leave the real stderr alone.
PYTEST = (sys.executable, "-m", "pytest", "--quiet", "--timeout=900", "--capture=sys")
UNSANITIZED = [f"tests/gpu/test_{name}.py" for name in ("compiled", "server", "benchmark")]
ENGINE = [
    f"tests/workers/test_{name}.py" for name in ("dense", "integers", "float_epilogue", "top_k", "scan")
]
# The second is the one test of the engine that compares all kernels with each other.
ON_THE_DEVICE = (
    *("tests/gpu", *ENGINE, *(f"--ignore={path}" for path in UNSANITIZED)),
    *("-k", "cuda or bits_ignore_family or not workers"),
)
OPEN_A_GPU = "from tilemul_workers._cuda.start import open_gpu; open_gpu(0).close()"


def passes(title, command, **variables):
    print(f"\n## {title}\n", flush=True)
    start = time.monotonic()
    status = subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode
    print(f"{title}: {'FAILED' if status else 'passed'} in {time.monotonic() - start:.0f} s", flush=True)
    return not status


def in_processes():
    return f"--numprocesses={min(len(os.sched_getaffinity(0)), 8)}"


def emulated():
    # Python is not built with the sanitizer, so its runtime must load first. It hooks C++ exceptions too.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitized = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    yield passes("NVRTC, Ray and the benchmark", [*PYTEST, *UNSANITIZED], GPU_TESTS="emulated")
    yield passes(
        "Emulated kernels", [*PYTEST, in_processes(), *ON_THE_DEVICE], GPU_TESTS="emulated", **sanitized
    )


def on_a_card():
    if not passes("Start-up check", [sys.executable, "-c", OPEN_A_GPU]):
        sys.exit(1)
    yield passes("Tests", [*PYTEST, in_processes(), *ON_THE_DEVICE], GPU_TESTS="card")
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in ("memcheck", "racecheck"):
            checked = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", OPEN_A_GPU]
            yield passes(f"compute-sanitizer's {tool}", checked)
    else:
        print("\ncompute-sanitizer is not on PATH, so it was NOT run")
    yield passes("Benchmark", [sys.executable, "-m", "benchmarks.gpu"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--card", action="store_true", help="use the first real GPU")
    outcomes = list(on_a_card() if parser.parse_args().card else emulated())
    sys.exit(0 if all(outcomes) else 1)
