import json

import numpy as np
import pytest

from tilemul._contract.dtypes import BFLOAT16, DTYPES
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.wire.json_writer import json_pieces
from tilemul_service._http.negotiation import JSON, NPY, SAFETENSORS, choose_form
from tilemul_service._requests.stages import chrome_trace, seconds_by_stage
from tilemul_workers._running.run import Span

FLOAT32 = DTYPES["float32"]


@pytest.mark.parametrize(
    "shape", [(), (3,), (0, 2), (2, 0), (40_000,), (40_000, 0), (3, 20_000), (2, 300, 70), (2, 0, 10**9)]
)
def test_json_comes_in_bounded_pieces_that_join_up(shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    pieces = list(json_pieces({"result": array}))
    assert json.loads(b"".join(pieces)) == {"shape": list(shape), "dtype": "int64", "data": array.tolist()}
    assert max(map(len, pieces)) < 120_000


@pytest.mark.parametrize(
    ("accept", "dtypes", "in_json", "form"),
    [
        ("", [FLOAT32], False, NPY),
        ("*/*", [FLOAT32], True, JSON),
        ("*/*", [BFLOAT16], False, SAFETENSORS),
        ("", [FLOAT32, FLOAT32], False, SAFETENSORS),
        ("application/octet-stream", [FLOAT32], True, NPY),
        ("*/*, Application/JSON", [FLOAT32], False, JSON),
        (f"{JSON};q=0.5, {SAFETENSORS}", [FLOAT32], True, SAFETENSORS),
        (f"{NPY}, {SAFETENSORS}", [FLOAT32], False, NPY),
        (f"{NPY}, {SAFETENSORS}", [BFLOAT16], False, SAFETENSORS),
        ("text/html, */*;q=oops", [FLOAT32], False, NPY),
    ],
)
def test_accept_picks_the_form(accept, dtypes, in_json, form):
    assert choose_form(accept, dtypes, in_json=in_json) == form


@pytest.mark.parametrize(
    ("accept", "dtype"), [("text/csv", FLOAT32), (NPY, BFLOAT16), (f"{JSON};q=0", FLOAT32)]
)
def test_a_form_that_cannot_be_had_is_a_406(accept, dtype):
    with pytest.raises(InvalidRequestError, match="safetensors") as raised:
        choose_form(accept, [dtype], in_json=False)
    assert raised.value.status == 406


SPANS = [
    Span("pack", "service", 10, 11, None),
    Span("tile", "w0", 11, 14, (0, 8, 0, 4)),
    Span("tile", "w0", 12, 13, (0, 8, 4, 8)),
    Span("tile", "w0", 15, 16, (0, 8, 8, 9)),
]


def test_overlapping_spans_count_once():
    assert seconds_by_stage(SPANS) == {"pack": 1, "tile": 4}


def test_overlapping_spans_get_threads_of_their_own():
    events = json.loads(chrome_trace(SPANS, 10, "job"))["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [(event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"]
    assert lanes == {1: "service", 2: "w0", 3: "w0"}
    assert spans == [(1, 0, 1e6), (2, 1e6, 3e6), (3, 2e6, 1e6), (2, 5e6, 1e6)]
