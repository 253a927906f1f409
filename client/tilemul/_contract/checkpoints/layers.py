"""A model's safetensors file, in which the tensors of an AWQ or GPTQ layer count as one matrix."""

import contextlib
import functools
import json
from pathlib import Path
from typing import NamedTuple

from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.quantized import Quantized
from tilemul._contract.wire.tensors import TensorFile

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_FORMATS = ("gptq", "gptq_v2")


class GptqConfig(NamedTuple):
    """What a model's config says of its GPTQ layers' zero points."""

    checkpoint_format: str | None = None
    asymmetric: bool = False


_NO_CONFIG = GptqConfig()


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


def config_beside(path: Path) -> GptqConfig:
    """Reads the config beside a model's file. One for GPTQ that names no format means `gptq`."""
    for name, method in (("quantize_config.json", "gptq"), ("config.json", None)):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            config = json.loads(path.with_name(name).read_bytes())
            config = config.get("quantization_config", config)
            named = config.get("checkpoint_format") or config.get("format")
            if (found := named or config.get("quant_method", method)) in _FORMATS:
                return GptqConfig(found, asymmetric=config.get("sym") is False)
    return _NO_CONFIG


def read(file: TensorFile, prefix: str, options: FileOptions, config: GptqConfig = _NO_CONFIG) -> Quantized:
    """Reads the layer whose tensors' names start with `prefix`."""
    qweight, qzeros, scales = (file.array(prefix + part) for part in _PARTS[:3])
    g_idx = file.array(f"{prefix}g_idx") if f"{prefix}g_idx" in file.entries else None

    @functools.cache
    def read_as(checkpoint_format: str) -> Quantized:
        return Quantized.from_gptq(qweight, qzeros, scales, g_idx, checkpoint_format=checkpoint_format)

    try:
        if g_idx is None and qweight.shape[1:] != scales.shape[1:]:
            return Quantized.from_awq(qweight, qzeros, scales)
        if options.checkpoint_format:
            return read_as(options.checkpoint_format)
        # A symmetric layer's zero points all lie in the middle. That shows its format, which configs may
        # state wrongly.
        for candidate in () if config.asymmetric else _FORMATS:
            if read_as(candidate).zero_points is None:
                return read_as(candidate)
        if config.checkpoint_format:
            return read_as(config.checkpoint_format)
        raise InvalidRequestError(
            "its zero points are ambiguous, since GPTQ stores them less one ('gptq', the usual format) or as "
            "they are ('gptq_v2'); say which with `checkpoint_format`, or put() the file from beside the "
            "model's config.json or quantize_config.json"
        )
    except InvalidRequestError as error:
        raise InvalidRequestError(f"layer {prefix[:-1][:200]!r}: {error}") from None
