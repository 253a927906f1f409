"""A collection of real text: search Python's own docstrings under a filter, and then change them.

    python examples/changing_corpus.py "read a compressed file"

Needs `pip install huggingface_hub onnxruntime tokenizers`. Downloads all-MiniLM-L6-v2 (90 MB, Apache-2.0).
"""

import importlib
import inspect
import sys

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilemul

MODEL = "Xenova/all-MiniLM-L6-v2"
MODULES = "bz2 csv gzip heapq itertools json lzma math os random shutil statistics tarfile textwrap zipfile"

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.no_padding()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(text: str) -> np.ndarray:
    ids = np.array([tokenizer.encode(text).ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return model.run(None, inputs)[0][0].mean(axis=0)


def show(title: str, hits: tilemul.Hits) -> None:
    print(f"\n{title}")
    for id, score, fields in zip(hits.ids, hits.scores, hits.metadata, strict=True):
        print(f"  {score:.2f}  {id}: {fields['text'][:70]}")


rows = {}
for module in MODULES.split():
    for name, member in inspect.getmembers(importlib.import_module(module), callable):
        if member.__doc__ and not name.startswith("_"):
            text = " ".join(inspect.getdoc(member).partition("\n\n")[0].split())
            rows[f"{module}.{name}"] = {"module": module, "is_class": inspect.isclass(member), "text": text}

question = " ".join(sys.argv[1:]) or "read a compressed file"
query = embed(question)

with tilemul.local() as tm:
    docs = tm.create_collection("stdlib", dim=len(query))
    docs.upsert(list(rows), [embed(fields["text"]) for fields in rows.values()], list(rows.values()))
    show(f"{question!r} in {docs.count()} docstrings", docs.search(query, 3))

    where = {"is_class": True, "module": {"$nin": ["os", "shutil"]}}
    show(f"Only where {where}", hits := docs.search(query, 3, where=where))

    gone = hits.metadata[0]["module"]
    deleted = docs.delete(where={"module": gone})
    mine = {"module": "mine", "is_class": True, "text": f"My own class to {question}."}
    docs.upsert(["mine.helper"], [embed(mine["text"])], [mine])
    show(
        f"Without the {deleted} rows of {gone}, and with a new one",
        hits := docs.search(query, 3, where=where),
    )
    assert all(fields["module"] != gone for fields in hits.metadata)
