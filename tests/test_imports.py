"""Imports go one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("client/tilemul", "service/tilemul_service", "workers/tilemul_workers")
ONLY_IMPORTED_BY = {
    "tilemul": ("client/", "workers/", "service/"),
    "tilemul_workers": ("workers/", "service/"),
    "tilemul_service": ("service/",),
    "ray": ("service/tilemul_service/_ray/",),
    "fastapi": ("service/tilemul_service/_routes/", "service/tilemul_service/_http/"),
    "starlette": ("service/tilemul_service/_routes/", "service/tilemul_service/_http/"),
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def imports():
    paths = (path for folder in SOURCES for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): set(imported_packages(path)) for path in paths}


@pytest.mark.parametrize(("package", "folders"), ONLY_IMPORTED_BY.items(), ids=ONLY_IMPORTED_BY)
def test_a_package_is_imported_only_where_it_belongs(imports, package, folders):
    importers = [path for path, packages in imports.items() if package in packages]
    assert importers
    assert [path for path in importers if not path.startswith(folders)] == []
