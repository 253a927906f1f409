"""Real text and real embeddings: Princeton's WordNet 3.0, and its entries through all-MiniLM-L6-v2.

WordNet comes from Debian's `wordnet-base`, or from the folder that WORDNET_DIR names. Embedding it takes some
minutes, once: the result is kept in the user's cache folder.
"""

import functools
import os
from pathlib import Path

import numpy as np
import platformdirs

_MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, as ONNX
_BATCH = 128


def _lines(kind: str) -> list[str]:
    folder = Path(os.environ.get("WORDNET_DIR", "/usr/share/wordnet"))
    if not folder.is_dir():
        raise SystemExit("this needs WordNet: install Debian's wordnet-base, or set WORDNET_DIR")
    files = [folder / f"{kind}.{part}" for part in ("noun", "verb", "adj", "adv")]
    return [line for file in files for line in file.read_text().splitlines() if not line.startswith(" ")]


@functools.cache
def names() -> list[str]:
    """About 147,000 words and names, such as `abraham lincoln`."""
    return sorted({line.split()[0].replace("_", " ") for line in _lines("index")})


@functools.cache
def entries() -> list[str]:
    """About 118,000 short texts: a word, and its definition with any examples."""
    return [
        f"{line.split()[4].replace('_', ' ')}: {line.partition('|')[2].strip()}" for line in _lines("data")
    ]


def _embed(texts: list[str]) -> np.ndarray:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
    tokens = [each.ids[: sum(each.attention_mask)] for each in tokenizer.encode_batch(texts)]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(hf_hub_download(_MODEL, "onnx/model.onnx"), options)
    vectors, lengths = np.empty((len(texts), 384), np.float32), np.array(list(map(len, tokens)))
    for length in np.unique(lengths):  # texts of one length need no padding
        alike = np.flatnonzero(lengths == length)
        for batch in np.split(alike, range(_BATCH, len(alike), _BATCH)):
            ids = np.array([tokens[index] for index in batch], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            vectors[batch] = session.run(None, inputs)[0].mean(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@functools.cache
def embeddings() -> np.ndarray:
    """A unit vector of 384 float32 values for each of `entries`."""
    path = platformdirs.user_cache_path("tilemul-benchmarks", ensure_exists=True) / "wordnet-minilm.npy"
    if not path.exists():
        np.save(partial := path.with_name("partial.npy"), _embed(entries()))
        partial.replace(path)
    return np.load(path)
