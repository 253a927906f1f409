"""Runs the examples of the README and the manual, each page from top to bottom in a folder of its own."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import clean_environment

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HAS_MODELS = os.getenv("CI")  # PyTorch's examples need `make .venv/torch`, and download a model
OTHER_STORES = ("qdrant_client", "chromadb", "faiss")  # `make .venv/peers` installs them


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [
        code
        for language, code in fenced
        if language in languages and (HAS_MODELS or "tilemul.torch" not in code)
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def store_of(block):
    """The other store whose client an example imports, if any."""
    return next((name for name in OTHER_STORES if re.match(rf"(import|from) {name}\b", block)), None)


@pytest.fixture(scope="module")
def environment(server):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return clean_environment({"TILEMUL_URL": server.url, "PATH": path})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "sh")], ids=lambda page: page.name
)
def test_examples_run(page, environment, tmp_path):
    for command, language in [([sys.executable, "-c"], "python"), (["bash", "-euo", "pipefail", "-c"], "sh")]:
        code = "\n".join(block for block in blocks(page, language) if not store_of(block))
        done = subprocess.run([*command, code], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "urn:tilemul:" not in done.stdout, "curl was answered with an error"


@pytest.mark.parametrize("store", OTHER_STORES)
def test_moving_from_another_store(store, tmp_path):
    if importlib.util.find_spec(store) is None:
        pytest.skip(f"{store} is not installed")
    start, *recipes = blocks(ROOT / "docs" / "recipes.md", "python")
    [recipe] = [block for block in recipes if store_of(block) == store]
    command = [sys.executable, "-c", start + recipe]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment({}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
