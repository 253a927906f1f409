"""Schemathesis sends what the OpenAPI document allows and what it forbids, and holds the replies to it."""

import subprocess
import sys

from tests.servers import local_server
from tests.wire import connect, put, whole_numbers

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_generated_request_gives_a_server_error_or_an_undocumented_reply(tmp_path):
    # A server of its own, because the run deletes whatever it finds.
    with local_server("--max-result-bytes", "10MB") as server, connect(server) as http:
        put(http, "weights", whole_numbers(2, 2))
        run = ["run", f"{server.url}/openapi.json", "--checks", CHECKS, "--phases", "examples,fuzzing"]
        done = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", *run, "--seed", "1", "--max-examples", "10"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: " in done.stdout
