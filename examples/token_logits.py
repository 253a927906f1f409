"""A language model's output layer as a service: hidden states times the transposed embedding table.

Needs `pip install huggingface_hub safetensors`. Downloads distilbert/distilgpt2 (350 MB, Apache-2.0).
"""

import time

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tilemul

TENSOR = "transformer.wte.weight"
path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
with safe_open(path, "numpy") as file:
    table = file.get_tensor(TENSOR)

with tilemul.local() as tm:
    embeddings = tm.put(path, name="distilgpt2-embeddings", tensor=TENSOR)
    print(f"Stored {embeddings.name}: {embeddings.shape} {embeddings.dtype}")
    for batch in (8, 8, 1, 64, 512):
        hidden = table[np.random.default_rng(batch).integers(0, len(table), batch)]
        plan = tm.explain(hidden, embeddings.T, placement="workers")
        before, start = tm.cache(), time.perf_counter()
        logits = tm.matmul(hidden, embeddings.T, placement="workers")
        seconds, after = time.perf_counter() - start, tm.cache()
        np.testing.assert_allclose(logits, hidden @ table.T, atol=1e-4)
        print(
            f"{batch:3} rows match NumPy: {seconds * 1e3:5.0f} ms, {plan.kernel}, {plan.tiles} tiles on the "
            f"{plan.placement}, {after.hits - before.hits} cache hits, {after.misses - before.misses} misses"
        )
