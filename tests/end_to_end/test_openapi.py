"""Schemathesis sends what the OpenAPI document allows and what it forbids, and holds the replies to it.

Its server has a small limit on results and no short deadline, so a sparse result's limit is tested here too.
"""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.servers import running_server
from tests.wire import connect, ended, problem, put, submit, whole_numbers

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.fixture(scope="module")
def small():
    """A server of its own, because Schemathesis deletes whatever it finds."""
    with running_server("--workers", 1, "--max-result-bytes", "10MB") as server:
        yield server


def test_a_sparse_result_stops_soon_after_the_limit(small):
    request = {"a": "line", "b": "line", "transpose_b": True, "threshold": 0}  # 720 GB, if it ran to its end
    with connect(small) as http:
        put(http, "line", np.ones((300_000, 1), np.float32))
        detail = problem(http.post("/v1/matmul", json=request), 413, "too-large")
        found = re.search(r"limit of 10,000,000 bytes, with ([\d,]+) entries so far", detail)
        assert int(found[1].replace(",", "")) < 20_000_000
        assert ended(http, submit(http, json=request))["error"]["type"] == "urn:tilemul:too-large"
        http.delete("/v1/matrices/line")


def test_no_generated_request_gives_a_server_error_or_an_undocumented_reply(small, tmp_path):
    with connect(small) as http:
        put(http, "weights", whole_numbers(2, 2))
        run = ["run", f"{small.url}/openapi.json", "--checks", CHECKS, "--phases", "examples,fuzzing"]
        done = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", *run, "--seed", "1", "--max-examples", "10"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: " in done.stdout
