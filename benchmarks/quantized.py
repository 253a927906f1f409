"""Stored quantized weights, embedded, against other libraries' 4-bit kernels and our own float32."""

import functools

import tilemul
from benchmarks.harness import compare, embedded_at_equal_threads, heading, limit_for, normal
from benchmarks.quantized_peers import ggml_q4_0, matmul_nbits

_ROUNDS = 5
_TOLERANCE = 0.02  # each library rounds the activations in its own way


def four_bits(tm: tilemul.Embedded) -> None:
    heading("Embedded: 4-bit weights in groups of 32, with quantized activations")
    for k, n, goals in [(4096, 14336, {1: 1.3, 8: 1.8, 256: 1.7}), (1536, 576, {1: None, 100: None})]:
        weights = tilemul.quantize(normal(n, k))
        stored, onnx_runtime = tm.put(weights).T, matmul_nbits(weights)
        for m, goal in goals.items():
            x, limit = normal(m, k), limit_for(m * k * n, "int8", weights.nbytes)
            ours = functools.partial(tm.matmul, x, stored, quantize_activations=True)
            rivals = {"MatMulNBits": functools.partial(onnx_runtime, x)}
            compare(f"{m} x {k} x {n}", ours, rivals, goal, limit, _TOLERANCE, _ROUNDS)
            compare("the same", ours, {"ggml": ggml_q4_0(weights, x)}, goal and 1, limit, _TOLERANCE, _ROUNDS)


def against_floats(tm: tilemul.Embedded) -> None:
    heading("Embedded: quantized weights of 4096 x 14336, against the same as float32")
    for bits in (4, 8):
        weights = tilemul.quantize(normal(14336, 4096), bits=bits)
        stored, floats = tm.put(weights, "quantized").T, tm.put(weights.dequantize(), "floats").T
        for m, rounds_rows in [(1, False), (256, False), (1, True), (256, True)]:
            x, goal = normal(m, 4096), 2.5 if (bits, m, rounds_rows) == (4, 1, False) else None
            compare(
                f"{bits} bits, {m} {'quantized' if rounds_rows else 'float'} row{'s' * (m > 1)}",
                functools.partial(tm.matmul, x, stored, quantize_activations=rounds_rows),
                {"our float32": functools.partial(tm.matmul, x, floats)},
                goal,
                limit_for(m * 4096 * 14336, "int8" if rounds_rows else "float32", weights.nbytes),
                _TOLERANCE,
                _ROUNDS,
            )


SUITES = {suite.__name__: suite for suite in (four_bits, against_floats)}
CONTEXT = embedded_at_equal_threads
