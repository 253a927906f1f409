"""Every package that the source imports is declared, and Ray's private names are in one file."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RAY = ROOT / "service/tilemul_service/_ray"


def nodes(path):
    return ast.walk(ast.parse(path.read_bytes()))


def imported_names(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def canonical(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def requirements(name):
    declared = tomllib.loads((ROOT / name).read_text())
    extras = declared["project"]["optional-dependencies"]
    optional = [requirement for extra in extras.keys() - {"dev"} for requirement in extras[extra]]
    return declared["project"]["dependencies"] + declared["build-system"]["requires"] + optional


@pytest.mark.parametrize(
    ("project", "own"), [("pyproject.toml", "service"), ("library/pyproject.toml", "library")]
)
def test_every_imported_package_is_declared_with_a_floor(project, own):
    paths = [path for folder in ("client/tilemul", "workers", own) for path in (ROOT / folder).rglob("*.py")]
    imported = {name.partition(".")[0] for path in paths for name in imported_names(path)}
    foreign = {name for name in imported - sys.stdlib_module_names if not name.startswith("tilemul")}
    declared = {canonical(requirement) for requirement in requirements(project) if ">=" in requirement}
    owners = packages_distributions()
    assert "cffi" in foreign
    assert [name for name in foreign if declared.isdisjoint(map(canonical, owners.get(name, [name])))] == []


@pytest.mark.parametrize("part", ["client", "library"])
def test_a_part_alone_has_the_floors_that_are_checked_for_the_whole(part):
    assert set(requirements(f"{part}/pyproject.toml")) <= set(requirements("pyproject.toml"))


def private_ray_names(path):
    """Private imports from Ray, private arguments, and private attributes of anything but our own objects."""
    yield from (name for name in imported_names(path) if re.match(r"ray\b.*\._", name))
    for node in nodes(path):
        if isinstance(node, ast.keyword) and (node.arg or "").startswith("_"):
            yield node.arg
        elif isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
            is_ours = ast.unparse(node.value) in ("self", "cluster") or ast.unparse(node) == "os._exit"
            yield from [] if is_ours else [node.attr]


def test_one_file_holds_every_private_name_of_rays():
    found = {path.name: set(private_ray_names(path)) for path in RAY.rglob("*.py")}
    assert {"ray._private.node.Node", "_temp_dir", "_serialize"} <= found.pop("internals.py")
    assert {name: private for name, private in found.items() if private} == {}
