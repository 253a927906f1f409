"""Compiles and links the kernels for macOS, on Arm and x86-64, without a Mac. Nothing that it builds is run.

python tools/check_macos.py [--only ARCHITECTURE]

Clang, the linker and macOS's C headers come from the `ziglang` package, and a macOS Python from conda-forge.
A wheel leaves its undefined symbols to the loader. Here each must be in that Python or in the C library.
"""

import argparse
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from cross_check import ROOT, require, run

RELEASE = "3.11"  # the wheels' Python
# Apple's name of each architecture, to Zig's and conda's.
ARCHITECTURES = {"arm64": ("aarch64", "osx-arm64"), "x86_64": ("x86_64", "osx-64")}
ERRORS = [
    "-Werror=unguarded-availability",  # a function that the oldest macOS lacks
    *("-Wframe-larger-than=131072", "-Werror=frame-larger-than"),  # a thread's stack has only 512 KiB there
]


def macos_python(prefix: Path, platform: str) -> tuple[Path, Path]:
    """Returns its folder of headers and its library, which are fetched once."""
    library = prefix / "lib" / f"libpython{RELEASE}.dylib"
    if not library.exists():
        require("micromamba")
        create = ["micromamba", "create", "-qy", "-p", prefix, f"--platform={platform}", "-c", "conda-forge"]
        run([*create, "--no-pyc", "--no-deps", f"python={RELEASE}"])
    return prefix / "include" / f"python{RELEASE}", library


def build(architecture: str) -> str:
    """Builds with the variables that cibuildwheel sets for the wheels, and says what came of it."""
    project = tomllib.loads((ROOT / "library" / "pyproject.toml").read_text())
    variables = project["tool"]["cibuildwheel"]["environment"]
    oldest, (machine, platform) = variables["MACOSX_DEPLOYMENT_TARGET"], ARCHITECTURES[architecture]
    folder = ROOT / "build" / "macos" / architecture
    headers, library = macos_python(folder / "python", platform)
    clang = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-macos.{oldest}"]
    variables |= {
        "_PYTHON_HOST_PLATFORM": f"macosx-{oldest}-{architecture}",
        "CC": shlex.join([*clang, f"-I{headers}", *ERRORS]),
        "LDSHARED": shlex.join([*clang, "-shared", str(library)]),
        "ZIG_GLOBAL_CACHE_DIR": str(folder / "cache"),
    }
    places = ["--build-lib", folder / "lib", "--build-temp", folder / "temp"]
    run([sys.executable, "setup.py", "-q", "build_ext", "--force", *places], variables)
    return f"macOS {oldest} on {architecture}: every kernel compiles and links"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=ARCHITECTURES)
    only = parser.parse_args().only
    for architecture in [only] if only else ARCHITECTURES:
        try:
            print(build(architecture), flush=True)
        except subprocess.CalledProcessError as error:
            sys.exit(f"the check for {architecture} failed at: {shlex.join(error.cmd)}")


if __name__ == "__main__":
    main()
