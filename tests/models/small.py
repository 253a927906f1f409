"""Small random models of the published kinds. As a script, it prints their digests for a kernel family."""

import json
import sys

import numpy as np
import torch
import transformers

from tools import check_models

_SHARED = {"vocab_size": 101, "num_hidden_layers": 2, "hidden_size": 72, "num_attention_heads": 3}
_WIDE = _SHARED | {"intermediate_size": 272, "max_position_embeddings": 320}  # deeper than one run of 256
KINDS = {
    "bert": ("BertModel", _WIDE),
    "mpnet": ("MPNetModel", _WIDE),
    "gpt2": ("GPT2LMHeadModel", _SHARED | {"bos_token_id": 1, "eos_token_id": 2}),
    "llama": ("LlamaForCausalLM", _WIDE | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
}
GENERATORS = ("gpt2", "llama")


def randomized(model, seed=0):
    """Gives it weights made of integers, since PyTorch's random floats depend on the CPU."""
    random = np.random.default_rng(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = random.integers(-(2**20), 2**20, parameter.shape) / 2**22
            parameter.copy_(torch.from_numpy(values + (parameter.ndim == 1 and name.endswith("weight"))))
    return model.eval()


def build(kind, seed=0, name=None, **settings):
    model_class = getattr(transformers, name or KINDS[kind][0])
    return randomized(model_class(model_class.config_class(**KINDS[kind][1] | settings)), seed)


def digests():
    import tilemul.torch

    tokens = check_models.sequences((37, 6))
    return {
        f"{kind} {weights}": check_models.digest(
            check_models.outputs(tilemul.torch.convert(build(kind), weights), tokens)
        )
        for kind in KINDS
        for weights in (None, "int8", "int4")
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    check_models.use_family(sys.argv[1])
    print(json.dumps(digests()))
