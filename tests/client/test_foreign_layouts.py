"""AWQ and GPTQ against their layouts written out value by value, and MatMulNBits against ONNX Runtime."""

import gzip

import numpy as np
import pytest
import safetensors.numpy

from tests.quantized import assert_same
from tilemul import InvalidRequestError, Quantized


def words(rows, bits, order=None):
    """Each row's values in int32 words, from the lowest bits up."""
    order = order or range(32 // bits)
    runs = np.asarray(rows).reshape(len(rows), -1, len(order)).tolist()
    packed = [[sum(run[at] << bits * place for place, at in enumerate(order)) for run in row] for row in runs]
    return np.array(packed, np.uint32).view(np.int32)


def layer(bits=4, inputs=256, group_size=32, zero=None):
    rng, groups = np.random.default_rng(0), -(-inputs // group_size)
    values, zeros = rng.integers(0, 2**bits, (inputs, 24)), rng.integers(0, 2**bits, (groups, 24))
    zeros = zeros if zero is None else np.full_like(zeros, zero)
    scales, g_idx = rng.uniform(0.01, 1, zeros.shape).astype(np.float16), np.arange(inputs) // group_size
    weights = ((values - zeros[g_idx]) * scales[g_idx].astype(np.float64)).T
    return values, zeros, scales, g_idx.astype(np.int32), weights


def awq(**shape):
    values, zeros, scales, _, weights = layer(**shape)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(values, 4, order), "qzeros": words(zeros, 4, order), "scales": scales}, weights


def gptq(bits=4, less=1, **shape):
    values, zeros, scales, g_idx, weights = layer(bits, **shape)
    qweight, qzeros = words(values.T, bits).T.copy(), words((zeros - less) % 2**bits, bits)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}, weights


@pytest.mark.parametrize(
    ("inputs", "group_size"), [(256, 32), (192, 128), (1024, 256), (200, 200), (480, 48)]
)
def test_awq_and_gptq(inputs, group_size):
    shape = {"inputs": inputs, "group_size": group_size}
    tensors, weights = awq(**shape)
    np.testing.assert_array_equal(Quantized.from_awq(**tensors).dequantize(), weights)
    for bits in (4, 8):
        tensors, weights = gptq(bits, **shape)
        q = Quantized.from_gptq(**tensors)
        np.testing.assert_array_equal(q.dequantize(), weights)
        assert_same(Quantized.from_gptq(**tensors | {"g_idx": None}, bits=bits, group_size=group_size), q)
        assert_same(Quantized.from_gptq(**gptq(bits, 0, **shape)[0], checkpoint_format="gptq_v2"), q)


@pytest.mark.parametrize(
    ("name", "config", "less"),
    [
        ("config.json", '{"quantization_config": {"checkpoint_format": "gptq_v2"}}', 0),
        ("quantize_config.json", '{"checkpoint_format": "gptq_v2"}', 0),
        ("quantize_config.json", '{"checkpoint_format": "gptq"}', 1),
        ("quantize_config.json", '{"bits": 4, "sym": false}', 1),
        ("config.json", '{"quantization_config": {"quant_method": "gptq", "sym": false}}', 1),
    ],
)
def test_the_config_beside_a_model_names_its_format(any_tm, tmp_path, name, config, less):
    parts, weights = gptq(less=less)
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({f"up.{part}": x for part, x in parts.items()}, path)
    (tmp_path / name).write_text(config)
    stored = any_tm.put(path, tensor="up")
    np.testing.assert_array_equal(stored.download().dequantize(), weights)
    assert not stored.notes


@pytest.mark.parametrize(("stated", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_an_asymmetric_layer_needs_its_format_stated(any_tm, tmp_path, stated, less):
    parts, weights = gptq(less=less)
    safetensors.numpy.save_file(parts, path := tmp_path / "model.safetensors")
    zipped = tmp_path / "model.safetensors.gz"
    zipped.write_bytes(gzip.compress(path.read_bytes()))  # which a server has to read itself
    ambiguous = r"zero points are ambiguous.*`checkpoint_format`"
    for config in ("", '{"hidden_size": 8}', '{"quantization_config": {"quant_method": "auto-round"}}'):
        (tmp_path / "config.json").write_text(config)
        with pytest.raises(InvalidRequestError, match=ambiguous):
            any_tm.put(path)
    (tmp_path / "config.json").unlink()
    for file in (path, zipped):
        with pytest.raises(InvalidRequestError, match=ambiguous):
            any_tm.put(file)
        stored = any_tm.put(file, checkpoint_format=stated)
        np.testing.assert_array_equal(stored.download().dequantize(), weights)
    x = np.ones((1, weights.shape[1]), np.float32)
    with pytest.raises(InvalidRequestError, match=ambiguous):
        any_tm.matmul(x, path, transpose_b=True)
    product = any_tm.matmul(x, path, transpose_b=True, checkpoint_format=stated)
    np.testing.assert_array_equal(product, any_tm.matmul(x, stored.T))


@pytest.mark.parametrize("less", [0, 1])
def test_a_symmetric_layer_shows_its_format_whatever_the_config_says(any_tm, tmp_path, less):
    parts, weights = gptq(less=less, zero=8)
    safetensors.numpy.save_file(parts, path := tmp_path / "model.safetensors")
    for config in ('{"bits": 4}', '{"format": "gptq", "sym": true}', '{"format": "gptq_v2", "sym": true}'):
        (tmp_path / "quantize_config.json").write_text(config)
        np.testing.assert_array_equal(any_tm.put(path).download().dequantize(), weights)


def test_a_layer_of_a_file_is_one_matrix(any_tm, tmp_path):
    made = {"awq": awq(), "gptq": gptq(), "m.v1": gptq(zero=8), "m.v2": gptq(less=0, zero=8), "int8": gptq(8)}
    tensors = {f"{name}.{part}": x for name, (parts, _) in made.items() for part, x in parts.items()}
    safetensors.numpy.save_file(tensors | {"awq.bias": np.ones(24)}, path := tmp_path / "model.safetensors")
    for name, (parts, weights) in made.items():
        stated = {"checkpoint_format": "gptq"} if name in ("gptq", "int8") else {}
        w = any_tm.put(path, tensor=name, **stated)
        np.testing.assert_array_equal(w.download().dequantize(), weights)
        assert not w.notes
        assert any_tm.put(path, tensor=f"{name}.weight", **stated).id == w.id
        np.testing.assert_array_equal(any_tm.put(path, tensor=f"{name}.qweight").download(), parts["qweight"])
    with pytest.raises(InvalidRequestError, match=r"holds 6 arrays.*'m\.v1'"):
        any_tm.put(path)
    parts, weights = gptq(zero=8)
    safetensors.numpy.save_file(parts, path)
    np.testing.assert_array_equal(any_tm.put(path).download().dequantize(), weights)
    safetensors.numpy.save_file(
        {f"up.{k}": x for k, x in parts.items()} | {"up.g_idx": parts["g_idx"] % 2}, path
    )
    with pytest.raises(InvalidRequestError, match=r"layer 'up'.*act-order"):
        any_tm.put(path, tensor="up")


def onnx_runtime(x, inputs, **attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper = onnx.helper
    node = helper.make_node("MatMulNBits", ["x", *inputs], ["y"], domain="com.microsoft", **attributes)
    x_info, y_info = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", x_info, y_info, constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(("k", "block_size"), [(96, 32), (77, 16), (600, 256), (20, 64)])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, None), (8, "packed")]
)
def test_matmul_nbits(k, block_size, bits, zeros, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")  # read on import
    rng, blocks = np.random.default_rng(0), -(-k // block_size)
    inputs = {
        "b": rng.integers(0, 256, (6, blocks, block_size * bits // 8), np.uint8),
        "scales": rng.normal(size=6 * blocks).astype(np.float32),
    }
    if zeros == "packed":
        inputs["zero_points"] = rng.integers(0, 256, (6, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "floats":
        inputs["zero_points"] = rng.uniform(-2, 17, (6, blocks)).astype(np.float32)
    wanted = onnx_runtime(np.eye(k, dtype=np.float32), inputs, K=k, N=6, bits=bits, block_size=block_size)
    q = Quantized.from_matmul_nbits(**inputs, k=k, bits=bits, block_size=block_size)
    np.testing.assert_allclose(q.T.dequantize(), wanted, rtol=0, atol=1e-5 if zeros == "floats" else 0)


AWQ, GPTQ = awq()[0], gptq()[0]
NBITS = {"b": np.zeros((3, 2, 16), np.uint8), "scales": np.ones(6), "k": 64, "block_size": 32}


@pytest.mark.parametrize(
    ("read", "given", "message"),
    [
        (Quantized.from_awq, GPTQ | {"g_idx": None}, "not AWQ's 4-bit GEMM layout"),
        (Quantized.from_awq, AWQ | {"qweight": AWQ["qweight"] / 1}, "qweight must be a matrix of int32"),
        (Quantized.from_awq, AWQ | {"group_size": 64}, "8 groups for 256 inputs"),
        (Quantized.from_awq, awq(group_size=8)[0], "multiple of 16"),
        (Quantized.from_awq, AWQ | {"scales": AWQ["scales"] * np.nan}, "scales holds nan"),
        (Quantized.from_gptq, AWQ, "not GPTQ's layout"),
        (Quantized.from_gptq, GPTQ | {"bits": 8}, "not GPTQ's layout for 8 bits"),
        (Quantized.from_gptq, GPTQ | {"qzeros": np.zeros((8, 12), np.int32)}, "GPTQ with 16 bits"),
        (Quantized.from_gptq, GPTQ | {"g_idx": GPTQ["g_idx"][::-1]}, "act-order"),
        (Quantized.from_gptq, GPTQ | {"g_idx": GPTQ["g_idx"][1:]}, "g_idx has shape"),
        (Quantized.from_gptq, GPTQ | {"checkpoint_format": "marlin"}, "not 'marlin'"),
        (Quantized.from_matmul_nbits, NBITS | {"k": 65}, r"shape \(outputs, 3, 16\) for k=65"),
        (Quantized.from_matmul_nbits, NBITS | {"bits": 2}, "bits must be 4 or 8"),
        (Quantized.from_matmul_nbits, NBITS | {"block_size": 48}, "power of two"),
        (Quantized.from_matmul_nbits, NBITS | {"scales": np.ones((2, 3))}, r"needs \(3, 2\)"),
        (Quantized.from_matmul_nbits, NBITS | {"zero_points": np.ones(6, np.uint8)}, "zero_points has shape"),
    ],
)
def test_bad_input_is_named(read, given, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(**{name: value for name, value in given.items() if value is not None})
