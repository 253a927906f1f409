"""The Open Inference Protocol, through Triton's own client and through requests that it would never send."""

import gzip
import json
import zlib

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.servers import local_server
from tests.wire import connect, problem, put, whole_numbers

LENGTH = "Inference-Header-Content-Length"
INFER = "/v2/models/oip-weights/infer"
WEIGHTS, X = whole_numbers(5, 7), whole_numbers(3, 5, seed=1)
KEY = "inference-key"


def triton_client(server):
    return triton.InferenceServerClient(server.url.removeprefix("http://"), network_timeout=120)


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as http:
        put(http, "oip-weights", WEIGHTS)
        yield http


@pytest.fixture(scope="module")
def client(server, http):
    with triton_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def guarded():
    limits = "--max-json-bytes", 4096, "--max-body-bytes", 1_000_000
    with local_server("--api-key", KEY, *limits) as server, connect(server, KEY) as http:
        put(http, "oip-weights", WEIGHTS)
        yield server, http


def tensor(name, array, binary=True, datatype=None):
    given = triton.InferInput(name, list(array.shape), datatype or np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_health_and_server_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    metadata = client.get_server_metadata()
    assert metadata["name"] == "tilemul"
    assert "binary_tensor_data" in metadata["extensions"]


@pytest.mark.parametrize(
    ("matrix", "a", "c"),
    [
        (WEIGHTS, ("FP32", [-1, 5]), ("FP32", [-1, 7])),
        (np.ones((2, 3), np.int8), ("INT8", [-1, 2]), ("INT32", [-1, 3])),
        (np.ones(4), ("FP64", [-1, 4]), ("FP64", [-1])),
        (np.ones((6, 2, 3), np.float16), ("FP16", [-1, 2]), ("FP16", [6, -1, 3])),
    ],
)
def test_a_stored_matrix_is_a_model(client, http, matrix, a, c):
    put(http, "oip-described", matrix)
    metadata = client.get_model_metadata("oip-described")
    assert metadata["inputs"] == [{"name": "A", "datatype": a[0], "shape": a[1]}]
    assert metadata["outputs"] == [{"name": "C", "datatype": c[0], "shape": c[1]}]
    config = client.get_model_config("oip-described")
    assert config["input"] == [{"name": "A", "data_type": f"TYPE_{a[0]}", "dims": a[1]}]


def test_every_model_has_version_one_alone(client):
    assert client.get_model_metadata("matmul", "1")["versions"] == ["1"]
    assert client.is_model_ready("oip-weights", "1")
    assert not client.is_model_ready("oip-weights", "2")
    assert not client.is_model_ready("oip-absent")
    assert_same(client.infer("oip-weights", [tensor("A", X)], "1").as_numpy("C"), X @ WEIGHTS)
    with pytest.raises(InferenceServerException, match=r"\[404\].*no version '2'"):
        client.infer("oip-weights", [tensor("A", X)], "2")


def test_an_id_pins_the_content(client, http):
    id = put(http, "oip-moving", WEIGHTS + 1)
    put(http, "oip-moving", WEIGHTS + 2)
    result = client.infer(id, [tensor("A", X)], request_id='say "é"')
    assert_same(result.as_numpy("C"), X @ (WEIGHTS + 1))
    reply = result.get_response()
    assert (reply["id"], reply["model_name"], reply["parameters"]) == ('say "é"', id, {"matrix_id": id})


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]
)
def test_each_type_travels_both_ways(client, dtype, binary):
    a, b = np.abs(X).astype(dtype), np.abs(WEIGHTS).astype(dtype)
    wanted = [triton.InferRequestedOutput("C", binary)]
    result = client.infer("matmul", [tensor("B", b, binary), tensor("A", a, binary)], outputs=wanted)
    out = dtype if a.dtype.kind == "f" else "int32" if a.itemsize == 1 else "int64"
    assert_same(result.as_numpy("C"), a.astype(out) @ b.astype(out))
    assert ("data" in result.get_output("C")) != binary


@pytest.mark.parametrize("binary", [True, False])
def test_bfloat16(client, tm, binary):
    tm.put(WEIGHTS.astype(ml_dtypes.bfloat16), "oip-bf16")
    wanted = [triton.InferRequestedOutput("C", binary)]
    result = client.infer("oip-bf16", [tensor("A", X, datatype="BF16")], outputs=wanted)
    assert result.get_output("C")["datatype"] == "BF16"
    assert_same(result.as_numpy("C"), X @ WEIGHTS)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.array([[np.nan], [-np.inf]]), np.ones((1, 1))),
        (np.array([[2**53 + 1]]), np.array([[3]])),
        (np.ones((0, 2)), np.ones((2, 3))),
        (np.ones(3), np.ones(3)),
        (whole_numbers(2, 150, 2), whole_numbers(2, 150)),
    ],
)
@pytest.mark.parametrize("binary", [True, False])
def test_awkward_values_and_shapes(client, a, b, binary):
    wanted = [triton.InferRequestedOutput("C", binary)]
    result = client.infer("matmul", [tensor("A", a, binary), tensor("B", b, binary)], outputs=wanted)
    np.testing.assert_array_equal(result.as_numpy("C"), a @ b)


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
@pytest.mark.parametrize(("rows", "binary"), [(3, False), (60_000, True)])
def test_compressed_and_large_bodies(client, algorithm, rows, binary):
    a = np.random.default_rng(0).integers(-(2**19), 2**19, (rows, 5)).astype(np.float32)  # sums stay exact
    result = client.infer(
        "oip-weights",
        [tensor("A", a, binary)],
        request_compression_algorithm=algorithm,
        response_compression_algorithm=algorithm,
    )
    assert_same(result.as_numpy("C"), a @ WEIGHTS)


@pytest.mark.parametrize("clamp", ["[0, null]", [0, None]])
def test_options_are_parameters_and_vectors_may_be_inputs(client, clamp):
    bias = np.arange(7, dtype=np.float32)
    options = {"transpose_a": True, "clamp": clamp, "out_dtype": "float64"}
    result = client.infer("oip-weights", [tensor("A", X.T), tensor("bias", bias)], parameters=options)
    assert_same(result.as_numpy("C"), np.maximum(X @ WEIGHTS + bias, 0).astype(np.float64))


@pytest.mark.parametrize("wishes", [{}, {"indices": True, "values": False}, {"indices": False}])
def test_top_k(client, wishes):
    wanted = [triton.InferRequestedOutput(*wish) for wish in wishes.items()]
    result = client.infer("oip-weights", [tensor("A", X)], outputs=wanted, parameters={"top_k": 2})
    indices = np.argsort(-X @ WEIGHTS, kind="stable")[:, :2]
    expected = {"values": np.take_along_axis(X @ WEIGHTS, indices, 1), "indices": indices}
    assert [output["name"] for output in result.get_response()["outputs"]] == list(wishes or expected)
    for name in wishes or expected:
        assert_same(result.as_numpy(name), expected[name])


def test_store_as_keeps_the_result_instead_of_sending_it(client, tm):
    reply = client.infer("oip-weights", [tensor("A", X)], parameters={"store_as": "oip-kept"}).get_response()
    assert (reply["outputs"], reply["parameters"]["stored_id"]) == ([], tm.matrix("oip-kept").id)
    assert_same(tm.matrix("oip-kept").download(), X @ WEIGHTS)


def test_scheduling_parameters_are_tolerated(client):
    scheduling = {"priority": 2, "timeout": 1, "sequence_id": 7, "sequence_start": True}
    pending = client.async_infer("oip-weights", [tensor("A", X)], **scheduling)
    assert_same(pending.get_result().as_numpy("C"), X @ WEIGHTS)


def test_the_client_shows_each_refusal(client):
    in_memory = tensor("A", X).set_shared_memory("region", X.nbytes)
    into_memory = triton.InferRequestedOutput("C")
    into_memory.set_shared_memory("region", 84)
    for reason, request in [
        ("shared memory is not supported", {"inputs": [in_memory]}),
        ("shared memory is not supported", {"outputs": [into_memory]}),
        ("use the request parameter top_k", {"outputs": [triton.InferRequestedOutput("C", class_count=2)]}),
        ("did you mean 'top_k'", {"parameters": {"topk": 1}}),
        ("datatype 'BYTES'", {"inputs": [tensor("A", np.array([b"text"], object))]}),
        ("a has 3 columns, and b has 5 rows", {"inputs": [tensor("A", X.T)]}),
        ("no stored matrix is named 'oip-absent'", {"model_name": "oip-absent"}),
        ("the input B is missing", {"model_name": "matmul"}),
    ]:
        with pytest.raises(InferenceServerException, match=rf"^\[4\d\d\] .*{reason}"):
            client.infer(**{"model_name": "oip-weights", "inputs": [tensor("A", X)]} | request)
    with pytest.raises(InferenceServerException, match=r"^\[404\] there is no route"):
        client.load_model("oip-weights")


def vector(**changes):
    return {"name": "A", "datatype": "FP32", "shape": [5], "data": [1, 0, 0, 0, 0]} | changes


def binary_request(size=20, tail=bytes(20), shape=(5,)):
    given = vector(data=None, shape=shape, parameters={"binary_data_size": size})
    text = json.dumps({"inputs": [given]}).encode()
    return text + tail, {LENGTH: str(len(text))}


def refusal(response):
    document = response.json()
    assert document["error"] == document["detail"]
    return f"{response.status_code} {document['error']}"


def test_what_kserves_client_sends_is_served(http):
    free = {"content_type": "np", "trace": 7}
    request = {
        "id": "1",
        "model_name": "oip-weights",
        "inputs": [vector(parameters=free)],
        "outputs": [{"name": "C", "parameters": free}],
    }
    assert http.post(INFER, json=request).json()["outputs"][0]["data"] == WEIGHTS[0].tolist()
    text = json.dumps(request | {"inputs": [vector(data=None, parameters=free | {"binary_data_size": 20})]})
    reply = http.post(INFER, content=text.encode() + X[0].tobytes(), headers={LENGTH: str(len(text))})
    assert reply.json()["outputs"][0]["data"] == (X[0] @ WEIGHTS).tolist()


def test_a_large_binary_body_without_its_length_is_told_so(guarded):
    body, _ = binary_request(size=40_000, tail=bytes(40_000), shape=[2000, 5])
    assert LENGTH in refusal(guarded[1].post(INFER, content=body))


def test_metrics_have_whole_routes_and_every_job_state(guarded):
    _, http = guarded
    routes = ["/v2", "/v2/models/{name}", "/v2/models/{name}/versions/{version}/config"]
    for route in routes:
        assert http.get(route.format(name="matmul", version=1)).status_code == 200
    http.post(INFER, json={"inputs": [vector()]})
    text = http.get("/metrics").text
    for route in [*routes, "/v2/models/{name}/infer"]:
        assert f'route="{route}"' in text
    for state in ("succeeded", "failed", "cancelled"):
        assert f'tilemul_jobs_total{{state="{state}"}} 0.0' in text


def test_plain_json_gets_plain_json(http):
    response = http.post(INFER, json={"inputs": [vector(shape=[1, 5], data=[[1, 0, 0, 0, 0]])]})
    assert response.json()["outputs"] == [
        {"name": "C", "datatype": "FP32", "shape": [1, 7], "data": WEIGHTS[0].tolist()}
    ]
    assert LENGTH not in response.headers
    assert "total;dur=" in response.headers["server-timing"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"inputs": None}, "inputs: Input should be a valid list"),
        ({"inputs": [3]}, "inputs.0: it must be an object"),
        ({"input": []}, "input: it is unknown"),
        ({"\ud800": 1}, ""),
        ({"id": "\ud800"}, "id"),
        ({"inputs": [vector(), vector()]}, "A is given twice"),
        ({"inputs": [vector(name="B")]}, "'B' is unknown"),
        ({"inputs": [vector(name="\ud800")]}, ""),
        ({"inputs": [vector(data=None)]}, "exactly one of data and"),
        ({"inputs": [vector(shape=[4])]}, "A.data has shape (5,)"),
        ({"inputs": [vector(shape=[-5])]}, "none negative"),
        ({"inputs": [vector(shape=[2**70, 0], data=[])]}, "no array can have"),
        ({"inputs": [vector(data=[1, 2, 3, 4, "five"])]}, "A.data[4]"),
        ({"inputs": [vector(datatype="INT8", data=[1, 2, 3, 4, 500])]}, "500"),
        ({"inputs": [vector(data=None, parameters={"binary_data_size": 20})]}, f"needs the header {LENGTH}"),
        ({"inputs": [vector(), vector(name="bias")], "parameters": {"bias": 1}}, "both as an input and"),
        ({"outputs": [{"name": "values"}]}, "no output 'values'"),
        ({"outputs": [{"name": "C"}, {"name": "C"}]}, "asked for twice"),
        ({"parameters": {"binary_data_output": "yes"}}, "true or false"),
        ({"parameters": {"clamp": "[0,"}}, "not valid JSON"),
        ({"parameters": {"out_dtype": {"names": 1}}}, "out_dtype"),
        ({"parameters": {"out_dtype": "\ud800", "\ud800": 1}}, "unknown option"),
    ],
)
def test_bad_json_is_explained(http, changes, reason):
    answer = refusal(http.post(INFER, content=json.dumps({"inputs": [vector()]} | changes)))
    assert answer.startswith(("400", "422"))
    assert reason in answer


BODY, HEADERS = binary_request()
GZIPPED = HEADERS | {"Content-Encoding": "gzip"}


@pytest.mark.parametrize(
    ("body", "headers", "reason"),
    [
        (b"", {}, "400 the body is not valid JSON"),
        (b"[]", {}, "422 the request's JSON: it must be an object"),
        (BODY, {}, f"400 binary_data_size needs the header {LENGTH}"),
        (BODY[:-1] + b"\xff", {}, f"400 binary_data_size needs the header {LENGTH}"),
        (BODY, {LENGTH: "-1"}, f"400 {LENGTH} must be a count"),
        (BODY, {LENGTH: "9"}, f"400 the part that {LENGTH} covers is not valid JSON"),
        (BODY, {LENGTH: "9" * 19}, f"400 {LENGTH} is 9,999"),
        (BODY[:-1], HEADERS, "400 the body ends after 19 of the 20 bytes"),
        (BODY + b"x", HEADERS, "400 the body goes on"),
        (*binary_request(size=16), "422 A has the binary_data_size 16"),
        (*binary_request(size=2**52, shape=[2**50]), "413 the tensors take"),
        (BODY, HEADERS | {"Content-Encoding": "br"}, "415"),
        (BODY, GZIPPED, "400 the body is not what its Content-Encoding says"),
        (gzip.compress(BODY)[:-4], GZIPPED, "400 the compressed body is cut short"),
        (gzip.compress(BODY)[:-8] + bytes(8), GZIPPED, "400 the body is not what"),
        (gzip.compress(BODY + bytes(1 << 22)), GZIPPED, "400 the body goes on"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_framing_is_explained(http, body, headers, reason):
    assert refusal(http.post(INFER, content=body, headers=headers)).startswith(reason)


def test_gzip_may_have_several_members(http):
    response = http.post(INFER, content=gzip.compress(BODY[:30]) + gzip.compress(BODY[30:]), headers=GZIPPED)
    assert response.json()["outputs"][0]["data"] == [0] * 7


def test_the_key_guards_all_but_health(guarded):
    server, _ = guarded
    with triton_client(server) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match=r"^\[401\] this server needs its API key"):
            client.get_server_metadata()
        with pytest.raises(InferenceServerException, match=r"^\[401\] the API key is wrong"):
            client.infer("oip-weights", [tensor("A", X)], headers={"Authorization": "Bearer no"})
        a = whole_numbers(20_000, 5)  # far over the limit for JSON, which its body begins with
        result = client.infer("oip-weights", [tensor("A", a)], headers={"Authorization": f"Bearer {KEY}"})
        assert_same(result.as_numpy("C"), a @ WEIGHTS)


def test_limits_apply_after_inflation_and_to_json_replies(guarded):
    _, http = guarded

    def deflated(body, headers):
        headers = headers | {"Content-Encoding": "deflate"}
        return refusal(http.post(INFER, content=zlib.compress(body), headers=headers))

    assert deflated(b"{" + b" " * 1_000_000, {}).startswith("413 the JSON is over")
    assert deflated(*binary_request(2_000_000, bytes(2_000_000), (100_000, 5))).startswith("413 the tensors")
    assert deflated(*binary_request(2000, bytes(2000), (100, 5))).startswith("413 C has 700 numbers")


def test_an_option_on_a_tensor_is_refused(http):
    inputs = [{"name": name, "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]} for name in "AB"]
    inputs[1]["parameters"] = {"transpose_b": True}
    reply = http.post("/v2/models/matmul/infer", json={"inputs": inputs})
    assert "transpose_b is an option" in problem(reply, 422, "invalid-request")
