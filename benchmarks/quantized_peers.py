"""Other libraries' products with the same 4-bit weights, which are symmetric and in groups of 32."""

import ctypes
import importlib.util
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

import tilemul
from benchmarks.hardware import THREADS

_GGML_F32, _GGML_Q4_0 = 0, 2


def matmul_nbits(weights: tilemul.Quantized) -> Callable[[np.ndarray], np.ndarray]:
    """ONNX Runtime's MatMulNBits at accuracy level 4, which quantizes the activations."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    n, k = weights.shape
    sizes = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": 4}
    constants = {"b": weights.codes.reshape(n, -1, 16), "scales": weights.scales.astype(np.float32)}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes)],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", k])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", n])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x})[0]


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Ggml:
    """The C functions of the ggml that llama-cpp-python built. Integers and pointers pass as 64-bit words."""

    def __init__(self) -> None:
        folder = Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib"
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = self._library[f"ggml_{name}"]
        function.restype = c_void_p
        return lambda *given: function(*(c_int64(x) if isinstance(x, int) else x for x in given))

    def context(self) -> int:
        return self.init(_ContextOptions(1 << 20, None, True))

    def repacking_buffer_type(self) -> int:
        registry = self.backend_cpu_reg()
        address = self.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(
            self.backend_reg_dev_get(registry, 0)
        )
        listed = iter(iter(types).__next__, None)
        return next(kind for kind in listed if b"REPACK" in c_char_p(self.backend_buft_name(kind)).value)


def ggml_q4_0(weights: tilemul.Quantized, x: np.ndarray) -> Callable[[], np.ndarray]:
    """ggml's product with repacked Q4_0. The rows are already in its memory, and the result stays there."""
    ggml, (n, k) = _Ggml(), weights.shape
    halves = (weights.values + 8).astype(np.uint8).reshape(n, -1, 2, 16)
    scales = weights.scales.astype(np.float16)[..., None].view(np.uint8)
    blocks = np.concatenate([scales, halves[:, :, 0] | halves[:, :, 1] << 4], axis=2)
    backend, constants, values = ggml.backend_cpu_init(), ggml.context(), ggml.context()
    ggml.backend_cpu_set_n_threads(backend, THREADS)
    w, rows = (
        ggml.new_tensor_2d(constants, _GGML_Q4_0, k, n),
        ggml.new_tensor_2d(values, _GGML_F32, k, len(x)),
    )
    ggml.backend_alloc_ctx_tensors_from_buft(constants, ggml.repacking_buffer_type())
    product, graph = ggml.mul_mat(values, w, rows), ggml.new_graph(values)
    ggml.build_forward_expand(graph, product)
    ggml.backend_alloc_ctx_tensors(values, backend)
    for tensor, array in ((w, blocks), (rows, x)):
        ggml.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
    result = np.ctypeslib.as_array(
        ctypes.cast(ggml.get_data(product), ctypes.POINTER(ctypes.c_float)), (len(x), n)
    )
    return lambda: (ggml.backend_graph_compute(backend, graph), result)[1]
