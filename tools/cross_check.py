"""Builds the kernels another way, apart from the installed ones, and tests that build.

python tools/cross_check.py {sanitize,neon,avx512,clang,old-toolchain} [PYTEST ARGUMENTS]

Each check builds under build/NAME, shows that its float results are bit for bit those of the installed
kernels, and runs tests/workers. All expect x86-64 Linux; docs/kernels.md lists the packages that they need.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
ARM_CPU = "max,sve=off,sme=off,pauth=off"  # it has i8mm, and the rest is slow to emulate
ARM_PACKAGES = [
    *("cffi", "lazy_loader", "setuptools"),
    *("ml_dtypes", "numpy", "platformdirs", "pydantic", "scipy"),
    *("hypothesis", "pytest", "pytest-timeout"),
]


@dataclass(frozen=True)
class Setup:
    build_variables: dict[str, str]
    run_variables: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable
    features: frozenset[str] = frozenset({"portable"})
    """What the build must offer, or the check would pass without running its kernels."""
    skipped: tuple[str, ...] = ()
    """Families, beside NumPy's, whose tests would only repeat the ordinary run, slowly."""


def run(command, variables=None, **options):
    environment = os.environ | (variables or {})
    return subprocess.run(
        list(map(str, command)), env=environment, cwd=ROOT, check=True, text=True, **options
    )


def output_of(command, variables=None):
    return run(command, variables, stdout=subprocess.PIPE).stdout.strip()


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"this check needs {' and '.join(missing)} on the PATH")


def compiler(name, flags=""):
    """The flags go last, after the build's own, to lower its -O3, which is slow to instrument."""
    require(name)
    command = f"""sh -c 'exec {name} "$@" {flags}' {name}"""
    return {"CC": command, "LDSHARED": f"{command} -shared", "CFLAGS": "-fPIC"}


def sanitize(_folder):
    build = compiler("gcc", f"{SANITIZERS} -O1 -g1 -fno-omit-frame-pointer")
    # Python is not built with the sanitizer, so its runtime must load first. It hooks C++ exceptions too.
    runtimes = [output_of(["gcc", f"-print-file-name={name}"]) for name in ("libasan.so", "libstdc++.so")]
    options = "detect_leaks=0:allocator_may_return_null=1"
    return Setup(build, {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options, "PYTHONMALLOC": "malloc"})


def avx512(_folder):
    headers = "-Iworkers/tilemul_workers/_c/common -include tools/emulated_x86.h"
    build = compiler("gcc", f"-O1 -mavx2 -mfma -mf16c -Wno-psabi {headers}") | {
        "LDFLAGS": "-Wl,--wrap=tm_cpu_features"
    }
    features = frozenset({"avx512", "avx512_vnni", "avx512_bf16", "avx_vnni", "amx_int8", "amx_bf16"})
    return Setup(build, features=features, skipped=("portable",))


def neon(folder):
    require("qemu-aarch64")
    build = compiler("aarch64-linux-gnu-gcc")
    python = str(arm_python(folder / "python"))
    return Setup(
        build, python=python, features=frozenset({"neon", "neon_dot", "neon_i8mm"}), skipped=("portable",)
    )


def clang(_folder):
    return Setup(compiler("clang"))


def old_toolchain(folder):
    """GCC 10 and the assembler of binutils 2.35, neither of which knows AVX-VNNI."""
    require("micromamba")
    # Apart, because conda-forge builds this compiler for newer binutils.
    for name, package in [("gcc", "gcc_impl_linux-64=10.3"), ("binutils", "binutils_impl_linux-64=2.35")]:
        if not (folder / name).exists():
            run(["micromamba", "create", "-qy", "-p", folder / name, "-c", "conda-forge", package])
    assembler = folder / "assembler" / "as"
    if not assembler.exists():
        assembler.parent.mkdir()
        assembler.symlink_to(folder / "binutils/bin/x86_64-conda-linux-gnu-as")
    return Setup(
        compiler(str(folder / "gcc/bin/x86_64-conda-linux-gnu-gcc"), f"-B{assembler.parent}"),
        features=frozenset({"portable", "avx2"}),
    )


def arm_python(prefix):
    """A script that runs an Arm Python under QEMU, with this environment's versions of the test packages."""
    release = "{}.{}".format(*sys.version_info)
    pins = [f"{name}=={version(name)}" for name in ARM_PACKAGES]
    script, record = prefix / "bin" / "emulated-python", prefix / "installed.json"
    if record.exists() and json.loads(record.read_text()) == [release, ARM_CPU, *pins]:
        return script
    require("micromamba")
    shutil.rmtree(prefix, ignore_errors=True)
    create = ["micromamba", "create", "-qy", "-p", prefix, "--platform=linux-aarch64", "-c", "conda-forge"]
    run([*create, "--no-pyc", f"python={release}"], {"CONDA_OVERRIDE_GLIBC": "2.28"})
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28")]
    target = prefix / "lib" / f"python{release}" / "site-packages"
    install = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--only-binary=:all:"]
    run([*install, *platforms, "--target", target, *pins])
    # -0 makes the script Python's sys.executable, so that tests can start Python without binfmt_misc.
    qemu = f'qemu-aarch64 -cpu {ARM_CPU} -L /usr/aarch64-linux-gnu -0 "$0"'
    script.write_text(f'#!/bin/sh\nexec {qemu} {shlex.quote(str(prefix / "bin" / "python"))} "$@"\n')
    script.chmod(0o755)
    record.write_text(json.dumps([release, ARM_CPU, *pins]))
    return script


def build(setup, folder):
    """Returns the variables under which Python imports this build."""
    library = folder / "lib"
    shutil.rmtree(library, ignore_errors=True)
    package, installed_kernels = "tilemul_workers", shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "workers" / package, library / package, ignore=installed_kernels)
    command = [
        "setup.py",
        "-q",
        "build_ext",
        "--force",
        "--build-lib",
        library,
        "--build-temp",
        folder / "temp",
    ]
    run([setup.python, *command], setup.build_variables | {"TILEMUL_REQUIRE_KERNELS": "1"})
    paths = [library, ROOT / "client", ROOT / "service"]
    return setup.run_variables | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def compare_float_bits(setup, variables):
    script = ROOT / "tools" / "float_digests.py"
    installed = json.loads(output_of([sys.executable, script]))
    checked = json.loads(output_of([setup.python, script], variables))
    if missing := setup.features - set(checked["features"]):
        sys.exit(f"this build cannot run {', '.join(sorted(missing))}")
    if not installed["digests"]:
        sys.exit("the installed kernels are missing, so there is nothing to compare with; build them first")
    expected = {scheme: digest for _, scheme, digest in installed["digests"]}
    if different := [name for name, scheme, digest in checked["digests"] if digest != expected[scheme]]:
        sys.exit(f"float bits differ from those of the installed kernels: {', '.join(different)}")
    print(f"Features: {', '.join(checked['features'])}")
    print(f"{len(checked['digests'])} float kernels give the same bits as the installed ones.", flush=True)


def run_tests(setup, variables, arguments):
    # A sanitizer reports on the real standard error and exits, which capturing by descriptor would hide.
    options = ["-q", "--capture=sys", "--timeout=1200", "-p", "no:cacheprovider"]
    skipped = [f"{start}{family}" for family in ("numpy", *setup.skipped) for start in "[-"]
    # These two files run no kernel, and qemu refuses the second one's mapping.
    selection = ["-k", f"not (test_ir.py or test_huge_pages.py or {' or '.join(skipped)})"]
    run([setup.python, "-m", "pytest", *options, *selection, "tests/workers", *arguments], variables)


CHECKS = {
    "sanitize": sanitize,
    "neon": neon,
    "avx512": avx512,
    "clang": clang,
    "old-toolchain": old_toolchain,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER, help="such as -x, or -k layout")
    arguments = parser.parse_args()
    folder = ROOT / "build" / arguments.check
    try:
        setup = CHECKS[arguments.check](folder)
        variables = build(setup, folder)
        compare_float_bits(setup, variables)
        run_tests(setup, variables, arguments.pytest_arguments)
    except subprocess.CalledProcessError as error:
        sys.exit(f"the {arguments.check} check failed at: {shlex.join(error.cmd)}")


if __name__ == "__main__":
    main()
