"""Real text and real vectors: Princeton's WordNet 3.0, through all-MiniLM-L6-v2 and through distilgpt2.

WordNet comes from Debian's `wordnet-base`, or from the folder that WORDNET_DIR names. Embedding it takes some
minutes, once: the result is kept in the user's cache folder.
"""

import functools
import os
from pathlib import Path

import numpy as np
import platformdirs

_MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, as ONNX
_LANGUAGE_MODEL = "distilbert/distilgpt2"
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


def embeddings_file() -> Path:
    path = platformdirs.user_cache_path("tilemul-benchmarks", ensure_exists=True) / "wordnet-minilm.npy"
    if not path.exists():
        np.save(partial := path.with_name("partial.npy"), _embed(entries()))
        partial.replace(path)
    return path


@functools.cache
def embeddings() -> np.ndarray:
    """A unit vector of 384 float32 values for each of `entries`."""
    return np.load(embeddings_file())


def output_layer(tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """distilgpt2's last hidden states as it reads some entries, and the table that it multiplies them by."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    weights = load_file(hf_hub_download(_LANGUAGE_MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(_LANGUAGE_MODEL, "tokenizer.json"))
    ids = tokenizer.encode(". ".join(entries()[::500])).ids[:tokens]

    def layer(name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = (weights[f"transformer.{name}.{part}"] for part in ("weight", "bias"))
        return x @ weight + bias if weight.ndim == 2 else torch.layer_norm(x, weight.shape, weight, bias)

    table = weights["transformer.wte.weight"]
    x = table[ids] + weights["transformer.wpe.weight"][: len(ids)]
    for block in (f"h.{number}" for number in range(6)):
        heads = layer(f"{block}.attn.c_attn", layer(f"{block}.ln_1", x)).reshape(len(x), 3, 12, -1)
        attended = torch.nn.functional.scaled_dot_product_attention(
            *heads.permute(1, 2, 0, 3), is_causal=True
        )
        x = x + layer(f"{block}.attn.c_proj", attended.transpose(0, 1).reshape(x.shape))
        inner = layer(f"{block}.mlp.c_fc", layer(f"{block}.ln_2", x))
        x = x + layer(f"{block}.mlp.c_proj", torch.nn.functional.gelu(inner, approximate="tanh"))
    return layer("ln_f", x).numpy(), table.numpy()
