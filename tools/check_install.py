"""Installs the last commit as users would, outside the checkout, and multiplies with each installation.

It covers the release's two wheels, an sdist with and without a compiler, a git URL, and the SDK alone.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from build_dist import build

from tilemul_workers._engine.native import families

ROOT = Path(__file__).resolve().parent.parent
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("TILEMUL_", "PYTHON"))}
NO_COMPILER = {"CC": "false"}

SERVER_CHECK = """
import subprocess, sys, urllib.request, numpy, tilemul
with tilemul.local() as tm:
    for page in ("/", "/docs"):
        assert urllib.request.urlopen(tm.url + page).status == 200
    if len(sys.argv) > 1:
        code = f"import tilemul; assert tilemul.Client({tm.url!r}).matmul([[2.0]], [[3.0]]) == 6"
        subprocess.run([sys.argv[1], "-c", code], check=True)
    print(tm.explain(numpy.ones((1, 1)), numpy.ones((1, 1))).kernel)
"""


def run(folder: Path, *command: object, **variables: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=CLEAN | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done


def install(folder: Path, name: str, source: object, **variables: str) -> Path:
    """Gives the environment's `bin`. Dependencies stay from one installation to the next."""
    programs = folder / name / "bin"
    if not programs.exists():
        run(folder, sys.executable, "-m", "venv", programs.parent)
    run(folder, programs / "pip", "uninstall", "--yes", "tilemul")
    run(
        folder,
        programs / "pip",
        "install",
        "--no-cache-dir",
        "-c",
        ROOT / "constraints.txt",
        source,
        **variables,
    )
    return programs


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(folder, "git", "clone", ROOT, "source")
        build(folder / "source", folder / "dist")
        patterns = "tilemul-*-cp311-abi3-manylinux*", "tilemul_library-*-cp311-abi3-manylinux*", "*.tar.gz"
        (wheel,), (light_wheel,), (sdist,) = (folder.glob(f"dist/{pattern}") for pattern in patterns)
        light = install(folder, "light", light_wheel, **NO_COMPILER)
        print(
            run(folder, light / "python", folder / "source/tools/check_wheel.py").stdout, end="", flush=True
        )
        a, b = np.random.default_rng(0).standard_normal((2, 300, 300))
        np.save(folder / "a.npy", a)
        np.save(folder / "b.npy", b)

        sdk = install(folder, "sdk", folder / "source/client", **NO_COMPILER)
        assert "\nray==" not in run(folder, sdk / "pip", "freeze").stdout
        for label, source, variables, compiles in [
            ("wheel without a compiler", wheel, NO_COMPILER, True),
            ("sdist", sdist, {}, True),
            ("git URL", f"git+{(folder / 'source').as_uri()}", {}, True),
            ("sdist without a compiler", sdist, NO_COMPILER, False),
        ]:
            programs = install(folder, "full", source, **variables)
            said = run(folder, programs / "tilemul", "matmul", "a.npy", "b.npy", "-o", "c.npy").stderr
            np.testing.assert_allclose(np.load(folder / "c.npy"), a @ b, atol=1e-10)
            (folder / "c.npy").unlink()
            kernel = run(folder, programs / "python", "-c", SERVER_CHECK, sdk / "python").stdout.strip()
            assert kernel == f"{families()[0] if compiles else 'numpy'}_f64", kernel
            assert ("kernels are missing" in said) != compiles, said
            print(f"{label}: right, on {kernel}; the SDK alone reaches it too", flush=True)


if __name__ == "__main__":
    main()
