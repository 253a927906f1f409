"""The rivals, each set up as its users would for speed, on as many threads as we get."""

import ctypes
import importlib.metadata
import os

import numpy as np

from benchmarks.hardware import THREADS
from benchmarks.harness import Call


def onnx_runtime(a: np.ndarray, b: np.ndarray) -> Call:
    """`b` is a constant of the model, so it is prepacked."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    kind, is_bytes = helper.np_dtype_to_tensor_dtype(a.dtype), a.itemsize == 1
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger" if is_bytes else "MatMul", ["a", "b"], ["c"])],
        "product",
        [helper.make_tensor_value_info("a", kind, a.shape)],
        [helper.make_tensor_value_info("c", TensorProto.INT32 if is_bytes else kind, None)],
        [numpy_helper.from_array(b, "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"a": a})[0]


def _torch():
    import torch

    torch.set_num_threads(THREADS)
    return torch


def pytorch_bytes(a: np.ndarray, b: np.ndarray) -> Call:
    torch = _torch()
    left, right = torch.from_numpy(a.view(np.int8)), torch.from_numpy(b)
    return lambda: torch._int_mm(left, right).numpy()


def pytorch_bfloat16(a: np.ndarray, b: np.ndarray) -> Call:
    """As a linear layer, whose weights run along depth: the layout that PyTorch is fastest with."""
    torch = _torch()
    left, right = (
        torch.from_numpy(np.ascontiguousarray(x).view(np.int16)).view(torch.bfloat16) for x in (a, b.T)
    )
    return lambda: torch.nn.functional.linear(left, right).view(torch.int16).numpy().view(a.dtype)


def _mkl_library() -> str:
    files = importlib.metadata.files("mkl")
    return str(next(file.locate() for file in files if file.name.startswith("libmkl_rt.so")).resolve())


def mkl(sparse, dense: np.ndarray) -> Call:
    os.environ.setdefault("MKL_RT", _mkl_library())
    import sparse_dot_mkl

    sparse_dot_mkl.mkl_set_num_threads(THREADS)
    return lambda: sparse_dot_mkl.dot_product_mkl(sparse, dense)


class _MatrixDescription(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("type", "mode", "diag")]


def mkl_inspected(sparse, dense: np.ndarray) -> Call:
    """MKL's inspector and executor: it is told to expect many such products, and may convert the matrix."""
    library, handle, general = ctypes.CDLL(_mkl_library()), ctypes.c_void_p(), _MatrixDescription(20, 0, 0)
    letter, real = {"float32": ("s", ctypes.c_float), "float64": ("d", ctypes.c_double)}[dense.dtype.name]
    as_it_is, row_major, columns = 10, 101, dense.shape[-1]
    indptr, indices = sparse.indptr.astype(np.int32), sparse.indices.astype(np.int32)

    def call(name: str, *arguments) -> None:
        plain = [ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x for x in arguments]
        assert getattr(library, f"mkl_sparse_{name}")(*plain) == 0, f"MKL's {name} failed"

    def multiply(_alive=(indptr, indices)) -> np.ndarray:
        result = np.empty((sparse.shape[0], *dense.shape[1:]), dense.dtype)
        start = as_it_is, real(1), handle, general
        if dense.ndim == 1:
            call(f"{letter}_mv", *start, dense, real(0), result)
        else:
            call(f"{letter}_mm", *start, row_major, dense, columns, columns, real(0), result, columns)
        return result

    library.MKL_Set_Num_Threads(THREADS)
    parts = indptr, indptr[1:], indices, sparse.data
    call(f"{letter}_create_csr", ctypes.byref(handle), 0, *sparse.shape, *parts)
    if dense.ndim == 1:
        call("set_mv_hint", handle, as_it_is, general, 1_000_000)
    else:
        call("set_mm_hint", handle, as_it_is, general, row_major, columns, 1_000_000)
    call("optimize", handle)
    return multiply
