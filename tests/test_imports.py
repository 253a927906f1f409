"""Imports go one way."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilemul_workers

ROOT = Path(__file__).parents[1]
SOURCES = ("client/tilemul", "service/tilemul_service", "workers/tilemul_workers")
ONLY_IMPORTED_BY = {
    "tilemul": ("client/", "workers/", "service/"),
    "tilemul_workers": (
        "workers/",
        "service/",
        "client/tilemul/_sdk/in_process",
        "client/tilemul/_sdk/embedded.py",
    ),
    "tilemul_service": ("service/",),
    "ray": ("service/tilemul_service/_ray/",),
    "uvicorn": ("service/tilemul_service/_process/", "service/tilemul_service/_http/"),
    "fastapi": ("service/tilemul_service/_routes/", "service/tilemul_service/_http/"),
    "starlette": ("service/tilemul_service/_routes/", "service/tilemul_service/_http/"),
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    paths = (path for folder in SOURCES for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): set(imported_names(path)) for path in paths}


@pytest.mark.parametrize(("package", "folders"), ONLY_IMPORTED_BY.items(), ids=ONLY_IMPORTED_BY)
def test_a_package_is_imported_only_where_it_belongs(imports, package, folders):
    importers = [path for path, names in imports.items() if package in {name.split(".")[0] for name in names}]
    assert importers
    assert [path for path in importers if not path.startswith(folders)] == []


@pytest.mark.parametrize("folder", ["client/tilemul/_contract/", "workers/", "service/"])
def test_of_the_sdks_private_modules_only_the_contract_is_shared(imports, folder):
    used = {name for path, names in imports.items() if path.startswith(folder) for name in names}
    assert {name.split(".")[1] for name in used if name.startswith("tilemul._")} == {"_contract"}


def test_the_service_and_the_sdk_import_only_the_librarys_public_names_and_all_of_them(imports):
    used = {name for path, names in imports.items() if not path.startswith("workers/") for name in names}
    assert {name for name in used if name.startswith("tilemul_workers")} == {
        f"tilemul_workers.{name}" for name in tilemul_workers.__all__
    }


def test_every_public_name_that_the_type_checker_sees_can_be_imported():
    assert all(getattr(tilemul_workers, name, name) != name for name in tilemul_workers.__all__)


def test_a_worker_that_imports_the_engine_loads_no_planner_store_or_reader():
    code = "import sys; from tilemul_workers import Engine, Tile; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    folders = {name.split(".")[1] for name in loaded if name.startswith("tilemul_workers.")}
    assert "_engine" in folders
    assert folders.isdisjoint({"_collections", "_store", "_files", "_planning", "_running", "_cuda"})


@pytest.mark.parametrize("source", SOURCES)
def test_no_folders_of_a_package_import_each_other_even_by_way_of_others(imports, source):
    """A folder within a folder counts as one of its own, and so does a module beside the top folders."""
    top, graph = (ROOT / source).parent, {}

    def folder_of(parts):
        depth = max(depth for depth in range(len(parts) + 1) if top.joinpath(*parts[:depth]).is_dir())
        return ".".join(parts[: max(depth, 2)])

    for path, names in imports.items():
        if path.startswith(source + "/") and path != source + "/__init__.py":
            own = folder_of(Path(path).with_suffix("").parts[1:])
            others = {
                folder_of(name.split(".")) for name in names if name.startswith(Path(source).name + ".")
            }
            graph.setdefault(own, set()).update(others - {own})
    assert len(graph) > 4
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the cycle


def test_the_library_does_without_pythons_cached_property_whose_lock_can_hang_a_forked_child(imports):
    users = [
        path
        for path, names in imports.items()
        if "functools.cached_property" in names or "functools.cached_property" in (ROOT / path).read_text()
    ]
    assert [path for path in users if path.startswith("workers/")] == []


def test_the_library_takes_its_locks_from_the_module_that_guards_them_against_ctrl_c(imports):
    pattern = re.compile(r"threading(\.| import .*)R?Lock")
    users = [
        path for path in imports if path.startswith("workers/") and pattern.search((ROOT / path).read_text())
    ]
    assert users == ["workers/tilemul_workers/_machine/locks.py"]
