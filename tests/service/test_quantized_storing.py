"""Quantized weights are stored, sent and fetched as they are, through every client."""

import asyncio

import httpx
import numpy as np
import pytest
import safetensors.numpy

import tilemul
from tests.quantized import EXAMPLES, assert_same, example
from tilemul._contract.content_id import content_id


@pytest.mark.parametrize("kind", EXAMPLES)
@pytest.mark.parametrize("transposed", [False, True])
def test_what_is_put_comes_back(any_tm, kind, transposed, tmp_path):
    q = example(kind).T if transposed else example(kind)
    w, weights = any_tm.put(q, "quantized"), q.dequantize()
    assert (w.shape, w.dtype, w.nbytes, w.sparse) == (q.shape, np.float32, q.nbytes, False)
    assert (w.bits, w.group_size, w.id) == (q.bits, q.group_size, content_id(q))
    assert_same(any_tm.matrix("quantized").download(), q)
    assert_same(w.T.download(), q.T)
    assert any_tm.put(w.download(tmp_path / "w.safetensors")).id == w.id
    assert any_tm.put(w, "quantized-too").bits == q.bits
    for view, dense in ((w, weights), (w.T, weights.T)):
        for rows in (3, slice(2, 9), [[8, 0], [1, 1]], []):
            np.testing.assert_array_equal(view[rows], dense[rows], strict=True)
        for offset in (0, 5, -3, 1000):
            np.testing.assert_array_equal(view.diagonal(offset), dense.diagonal(offset), strict=True)


def test_a_type_makes_them_dense_and_what_cannot_take_them_says_so(any_tm, tmp_path):
    q = example("symmetric")
    dense = any_tm.put(q, dtype="float32")
    assert (dense.bits, dense.id) == (None, content_id(q.dequantize()))
    w = any_tm.put(q)
    assert "4 bits in groups of 32" in repr(w)
    for name in ("w.npy", "w.json"):
        with pytest.raises(tilemul.InvalidRequestError, match=r"need a \.safetensors file"):
            w.download(tmp_path / name)
    for x in (q, w):
        with pytest.raises(tilemul.InvalidRequestError, match="dense 2-D array, and it is quantized"):
            any_tm.pack(x, (2, 2))


def test_each_difference_changes_the_id():
    values, scales = np.ones((32, 32), np.uint8), np.ones((32, 1), np.float32)
    q = tilemul.Quantized(values, scales)
    others = [
        q.T,
        q.dequantize(),
        tilemul.Quantized(values.astype(int) - 8, scales),
        tilemul.Quantized(values, scales, bits=8),
        tilemul.Quantized(values[:, 1:], scales),
        tilemul.Quantized(values, scales, 0),
        tilemul.Quantized(values, scales, None, 0),
    ]
    assert len({content_id(x) for x in (q, *others)}) == len(others) + 1
    assert content_id(q) == content_id(tilemul.Quantized(values.T, scales.astype(">f8")))


def test_a_folder_keeps_half_a_byte_a_value_and_serves_no_damaged_bit(tmp_path):
    q = tilemul.quantize(np.random.default_rng(0).normal(size=(256, 512)))
    with tilemul.embedded(data_dir=tmp_path) as tm:
        tm.put(q, "w")
    [path] = tmp_path.rglob("b3-*")
    sound = path.read_bytes()
    assert len(sound) < 256 * 512 * 4.5 / 8 + 1024
    start = 8 + int.from_bytes(sound[:8], "little")
    for at in (*range(start, start + 48, 8), len(sound) - 1):
        path.chmod(0o600)
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with tilemul.embedded(data_dir=tmp_path) as tm, pytest.raises(tilemul.DamagedDataError):
            tm.matrix("w").download()
    path.write_bytes(sound)
    with tilemul.embedded(data_dir=tmp_path) as tm:
        assert (tm.matrix("w").bits, tm.matrix("w").group_size) == (4, 32)
        assert_same(tm.matrix("w").download(), q)


def test_the_async_client(server):
    async def there_and_back(q):
        async with tilemul.AsyncClient(server.url) as tm:
            return await (await tm.put(q)).download()

    assert_same(asyncio.run(there_and_back(example("offsets"))), example("offsets"))


PARTS = {
    "w.codes": np.array([[0x21, 0x03]], np.uint8),
    "w.scales": np.array([[0.5]], np.float16),
    "w.inputs": np.array(3),
    "w.bits": np.array(4),
    "w.group_size": np.array(0),
}


def test_plain_http(server):
    record = httpx.post(f"{server.url}/v1/matrices", content=safetensors.numpy.save(PARTS)).json()
    assert (record["shape"], record["dtype"], record["bits"]) == ([1, 3], "float32", 4)
    url = f"{server.url}/v1/matrices/{record['id']}"
    assert safetensors.numpy.load(httpx.get(f"{url}/data").content)["matrix.codes"].tolist() == [[0x21, 3]]
    assert httpx.post(f"{url}/rows", json=[0]).json()["data"] == [[0.5, 1, 1.5]]
    refused = httpx.get(f"{url}/data", headers={"Accept": "application/json"})
    assert (refused.status_code, "only as application/x-safetensors" in refused.text) == (406, True)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("inputs", 9, "rows of 5 bytes"),
        ("inputs", -1, "w.inputs must be one whole number"),
        ("bits", 5, "bits must be 4 or 8"),
        ("bits", [4, 4], "w.bits must be one whole number"),
        ("group_size", 7, "group_size must be"),
        ("signed", 2, "w.signed must be one whole number from 0 to 1"),
        ("codes", [[1, 2]], "codes must be uint8"),
        ("codes", np.array([[1, 0x12]], np.uint8), "unused half"),
        ("scales", [[1.0, 2.0]], "scales has shape"),
        ("scales", [[np.nan]], "scales holds nan"),
        ("scales", None, "no tensor 'w.scales'"),
        ("zero_points", [[99]], "zero_points holds 99"),
    ],
)
def test_bad_parts_are_named(server, part, value, message):
    parts = {name: np.asarray(x) for name, x in (PARTS | {f"w.{part}": value}).items() if x is not None}
    reply = httpx.post(f"{server.url}/v1/matrices", content=safetensors.numpy.save(parts))
    assert reply.status_code in (400, 422)
    assert message in reply.json()["detail"]
