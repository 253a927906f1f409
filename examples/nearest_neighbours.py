"""Exact cosine search over real embeddings: the words nearest to some words, in a language model's table.

    python examples/nearest_neighbours.py king Paris Tuesday

Needs `pip install huggingface_hub safetensors`. Downloads distilbert/distilgpt2 (350 MB, Apache-2.0).
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tilemul

MODEL = "distilbert/distilgpt2"
SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # how the vocabulary marks the start of a word

rows = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_text(encoding="utf-8"))
tokens = {row: token.removeprefix(SPACE) for token, row in rows.items()}
words = sys.argv[1:] or ["king", "Paris", "Tuesday", "matrix"]
if unknown := [word for word in words if SPACE + word not in rows]:
    sys.exit(f"not single tokens of {MODEL}: {', '.join(unknown)}")

with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
    table = file.get_tensor("transformer.wte.weight")
table /= np.linalg.norm(table, axis=1, keepdims=True)
queries = table[[rows[SPACE + word] for word in words]]

with tilemul.local() as tm:
    corpus = tm.put(table, name="tokens")
    print(f"Searching {corpus.shape[0]:,} vectors with {tm.explain(queries, corpus.T, top_k=8).kernel}")
    scores, found = tm.topk(queries, corpus.T, 8)
    # The search is exact: it gives the bits and the order of the full product, which it never makes.
    full = queries @ corpus.T
    np.testing.assert_array_equal(found, np.argsort(-full, kind="stable")[:, :8])
    np.testing.assert_array_equal(scores, np.take_along_axis(full, found, axis=1))

for word, best, near in zip(words, scores, found, strict=True):
    print(
        f"{word}: "
        + ", ".join(f"{tokens[row]} {score:.2f}" for row, score in zip(near[1:], best[1:], strict=True))
    )
