"""A model's safetensors file, in which the tensors of an AWQ or GPTQ layer count as one matrix."""

import contextlib
import json
from pathlib import Path

from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.quantized import Quantized
from tilemul._contract.wire.tensors import TensorFile

_PARTS = ("qweight", "qzeros", "scales", "g_idx")


def pick(file: TensorFile, options: FileOptions) -> tuple[str, bool]:
    """The wanted matrix's name and False, or for a layer, what its tensors' names start with and True.

    A layer goes by `LAYER` or `LAYER.weight`. Each of its tensors can still be asked for by name.
    """
    prefixes = (name.removesuffix("qweight") for name in file.entries if name.rpartition(".")[2] == "qweight")
    layers = {prefix[:-1] or "weight": prefix for prefix in prefixes if f"{prefix}scales" in file.entries}
    layer_of = {prefix + part: layer for layer, prefix in layers.items() for part in _PARTS}
    names, wanted = file.names, options.tensor
    if wanted is None or wanted not in names:
        if wanted is None or (wanted := wanted.removesuffix(".weight")) not in layers:
            wanted = options.pick(list({layer_of.get(name, name): None for name in names}))
        if wanted in layers:
            return layers[wanted], True
    return wanted, False


def configured_format(path: Path) -> str | None:
    """The GPTQ format that the config beside a model's file names, if there is one."""
    for name in ("quantize_config.json", "config.json"):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            config = json.loads(path.with_name(name).read_bytes())
            config = config.get("quantization_config", config)
            if found := config.get("checkpoint_format", config.get("format")):
                return found if found in ("gptq", "gptq_v2") else None
    return None


def read(file: TensorFile, prefix: str, checkpoint_format: str | None = None) -> tuple[Quantized, list[str]]:
    """The layer's weights, and notes on what was assumed."""
    qweight, qzeros, scales = (file.array(prefix + part) for part in _PARTS[:3])
    g_idx = file.array(f"{prefix}g_idx") if f"{prefix}g_idx" in file.entries else None
    try:
        if g_idx is None and qweight.shape[1:] != scales.shape[1:]:
            return Quantized.from_awq(qweight, qzeros, scales), []
        if checkpoint_format:
            return Quantized.from_gptq(
                qweight, qzeros, scales, g_idx, checkpoint_format=checkpoint_format
            ), []
        # Only the model's config.json names the format. But all zero points in the middle is symmetric.
        as_stored = Quantized.from_gptq(qweight, qzeros, scales, g_idx, checkpoint_format="gptq_v2")
        if as_stored.zero_points is None:
            return as_stored, []
        weights = Quantized.from_gptq(qweight, qzeros, scales, g_idx)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"layer {prefix[:-1][:200]!r}: {error}") from None
    note = "read the zero points as checkpoint_format 'gptq'; for 'gptq_v2', put() it beside its config.json"
    return weights, [] if weights.zero_points is None else [note]
