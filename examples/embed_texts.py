"""Embeds texts with the same bits in any batch, and searches them.

Needs `pip install sentence-transformers`. Downloads all-MiniLM-L6-v2 (90 MB, Apache-2.0).
"""

from sentence_transformers import SentenceTransformer

import tilemul.torch

TEXTS = [
    "Mercury is the planet closest to the sun.",
    "Bread rises because yeast turns sugar into carbon dioxide, which the dough's gluten traps.",
    "Owls hunt at night.",
    "A matrix product takes the dot product of every row with every column.",
]
QUESTION = "Why does dough get bigger?"


def moved_by_batching(model: SentenceTransformer) -> int:
    return int((model.encode(TEXTS, batch_size=1) != model.encode(TEXTS, batch_size=4)).sum())


model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
print(f"PyTorch: batching changes {moved_by_batching(model)} values")
tilemul.torch.convert(model)
print(f"Tilemul: batching changes {moved_by_batching(model)} values")

[score], [best] = tilemul.topk(model.encode(QUESTION), model.encode(TEXTS).T, 1)
print(f"{QUESTION} {TEXTS[best]} ({score:.2f})")
