"""Imports go one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("client/tilemul", "service/tilemul_service", "workers/tilemul_workers")
ONLY_IMPORTED_BY = {
    "tilemul": ("client/", "workers/", "service/"),
    "tilemul_workers": (
        "workers/",
        "service/",
        "client/tilemul/_sdk/in_process.py",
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
