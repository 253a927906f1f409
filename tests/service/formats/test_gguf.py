"""GGUF files, against the `gguf` package's own writer and `dequantize`."""

import gzip
import struct

import gguf
import httpx
import numpy as np
import pytest

import tilemul
from tilemul._contract.file_options import parse_file_options
from tilemul_workers import read_matrix

TYPES = gguf.GGMLQuantizationType
BITS = {"Q4_0": 4, "Q4_1": 4, "Q5_0": 8, "Q5_1": 8, "Q8_0": 8, "Q4_K": 4, "Q5_K": 8, "Q6_K": 8}


def random_blocks(name, shape):
    """Any bytes make a block, except those that spell a scale that is not finite."""
    values, size = gguf.GGML_QUANT_SIZES[TYPES[name]]
    blocks = np.random.default_rng(0).integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    for high_byte in (1, 3, size - 1):
        blocks[blocks[:, high_byte] & 0x7C == 0x7C, high_byte] ^= 0x40
    return blocks.reshape(*shape[:-1], -1)


def write(path, tensors, alignment=None, **keywords):
    writer = gguf.GGUFWriter(path, "llama", **keywords)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list(["a", "é", "three"])
    writer.add_token_scores([0.5, 1.0, 2.0])
    writer.add_array("nested", [[1, 2], [3]])
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(data, tensor=None):
    return read_matrix(data, parse_file_options(tensor=tensor)).data


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    floats = np.random.default_rng(1).normal(size=(5, 7)).astype(np.float32)
    tensors = {name: (name, gguf.quantize(floats, TYPES[name])) for name in ("F32", "F16", "BF16")}
    tensors |= {name: (name, random_blocks(name, (150, 512))) for name in (*BITS, "IQ4_NL")}
    tensors |= {"norm": ("F32", floats[0]), "experts": ("Q8_0", random_blocks("Q8_0", (2, 3, 64)))}
    return write(tmp_path_factory.mktemp("gguf") / "model.gguf", tensors, alignment=256)


@pytest.fixture
def small(tmp_path):
    return write(tmp_path / "small.gguf", {"only": ("Q4_0", random_blocks("Q4_0", (16, 32)))}).read_bytes()


def test_each_type_is_read_without_loss(any_tm, model):
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name not in ("IQ4_NL", "experts"):
            w = any_tm.put(model, tensor=tensor.name)
            assert w.bits == BITS.get(tensor.name)
            wanted = gguf.dequantize(tensor.data, tensor.tensor_type)
            np.testing.assert_array_equal(np.asarray(w.download(), np.float32), wanted, strict=True)


def test_four_bits_take_no_more_room_than_in_the_file(any_tm, model):
    assert any_tm.put(model, tensor="Q4_0").nbytes == 150 * 512 // 32 * 18


def test_a_stack_of_experts_becomes_rows_with_a_note(any_tm, model):
    w = any_tm.put(model, tensor="experts")
    assert (w.shape, w.notes) == ((6, 64), ("read tensor 'experts' of shape (2, 3, 64) as (6, 64)",))


def test_a_server_reads_the_file_too_and_the_sdk_sends_only_the_tensor(server, tm, model, monkeypatch):
    sent, post = [], tilemul._sdk.remote_matrices.post
    monkeypatch.setattr("tilemul._sdk.remote_matrices.post", lambda *x: sent.append(x[1].nbytes) or post(*x))
    w = tm.put(model, tensor="Q5_K", dtype="float64")
    assert sent == [w.nbytes + 128]
    for body in (model.read_bytes(), gzip.compress(model.read_bytes(), 1)):
        assert (
            httpx.post(f"{server.url}/v1/matrices?tensor=Q5_K&dtype=float64", content=body).json()["id"]
            == w.id
        )


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("IQ4_NL", "'IQ4_NL' has the type IQ4_NL; the supported types are F32, F16, BF16, Q4_0"),
        ("nrom", "no tensor 'nrom' .did you mean 'norm'.*it holds 'F32', 'F16'"),
        (None, "holds 14 arrays; pick one with `tensor`: 'F32'"),
    ],
)
def test_what_cannot_be_read_is_named(any_tm, model, tensor, message):
    with pytest.raises(tilemul.InvalidRequestError, match=message):
        any_tm.put(model, tensor=tensor)


def test_a_file_cut_anywhere_says_so(small):
    assert read(small).shape == (16, 32)
    for length in range(4, len(small)):
        with pytest.raises(tilemul.BadFileError, match="GGUF file is truncated"):
            read(small[:length])


def test_a_damaged_header_is_an_error_or_leaves_a_matrix(small):
    outcomes = set()
    for at in range(len(small) - 16 * 18):
        for byte in (0, 9, 0xFF):
            try:
                outcomes.add(read(small[:at] + bytes([byte]) + small[at + 1 :]).ndim)
            except tilemul.InvalidRequestError:
                outcomes.add("refused")
    assert outcomes == {2, "refused"}


def test_other_versions_types_and_scales_are_named(small, tmp_path):
    code_at = small.index(b"only") + 4 + 4 + 16
    big = write(tmp_path / "big.gguf", {}, endianess=gguf.GGUFEndian.BIG).read_bytes()
    for data, message in [
        (small[:4] + struct.pack("<I", 1) + small[8:], "of version 1"),
        (big, "big-endian"),
        (small[:code_at] + struct.pack("<I", 999) + small[code_at + 4 :], "type 999, which is unknown"),
        (small[:-18] + b"\x00\x7e" + small[-16:], r"'only' is damaged: scales holds nan at \[15, 0\]"),
    ]:
        with pytest.raises(tilemul.BadFileError, match=message):
            read(data)
