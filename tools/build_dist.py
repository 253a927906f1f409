"""Builds what a release is made of, in dist/: an sdist, a wheel made from it, and the library's own wheel.

Each wheel serves Python 3.11 and later, holds every kernel of this kind of machine, and needs no compiler.
Its manylinux tag follows from the C library that $CC builds against, so an older one serves more systems.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def build(source: Path, folder: Path) -> None:
    """Leaves just the three files in `folder`."""
    variables = os.environ | {
        "TILEMUL_REQUIRE_KERNELS": "all",
        # Python's own link command may name folders of this machine.
        "LDSHARED": f"{os.environ.get('CC', 'cc')} -shared",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # for patchelf
    }

    def run(*arguments: object) -> None:
        subprocess.run([sys.executable, "-m", *map(str, arguments)], env=variables, check=True)

    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        run("build", "--quiet", "--sdist", "--outdir", folder, source)
        (sdist,) = folder.iterdir()
        shutil.unpack_archive(sdist, scratch)
        (unpacked,) = Path(scratch).iterdir()
        abi3 = "--config-setting=--build-option=--py-limited-api=cp311"
        run("build", "--quiet", "--wheel", abi3, "--outdir", scratch, unpacked)
        run("build", "--quiet", "--wheel", "--outdir", scratch, source / "library")
        run("auditwheel", "repair", "--wheel-dir", folder, *Path(scratch).glob("*.whl"))


if __name__ == "__main__":
    build(ROOT, ROOT / "dist")
