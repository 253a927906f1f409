"""Checks five published models: close to PyTorch's outputs, and the same bits however they are run.

python tools/check_models.py [--weights int8] [MODEL ...]

It downloads them from Hugging Face. The tests make the same checks on small random models.
"""

import argparse
import copy
import hashlib
import json
import os
import subprocess
import sys

import torch

TOLERANCE = 1e-4  # of the largest output
MODELS = {
    "all-MiniLM-L6-v2": ("sentence-transformers", "embedder"),
    "all-mpnet-base-v2": ("sentence-transformers", "embedder"),
    "ms-marco-MiniLM-L6-v2": ("cross-encoder", "ranker"),
    "distilgpt2": ("distilbert", "generator"),
    "SmolLM2-135M-Instruct": ("HuggingFaceTB", "generator"),
}
LENGTHS = (290, 7, 33, 1)
TEXTS = [
    "A matrix is stored once, and then multiplied against again and again.",
    "Hello.",
    "The same text should get the same embedding, whatever else is in its batch. " * 20,
    "Which planet is closest to the sun?",
]


def expect(is_true, what):
    if not is_true:
        raise AssertionError(what)


def expect_same(found, expected, what):
    expect(len(found) == len(expected) > 0, f"{what}: the number of outputs differs")
    for number, (one, other) in enumerate(zip(found, expected, strict=True)):
        expect(one.numpy().tobytes() == other.numpy().tobytes(), f"{what}: the bits of input {number} differ")


def distance(found, expected):
    """The largest difference, relative to the largest output."""
    found, expected = (torch.cat([each.flatten() for each in outputs]) for outputs in (found, expected))
    return float((found - expected).abs().max() / expected.abs().max())


def sequences(lengths=LENGTHS):
    """Tokens that any vocabulary has, and that none uses for padding."""
    return [(torch.arange(length) * 37 + length) % 89 + 5 for length in lengths]


@torch.no_grad()
def outputs(network, tokens, side="right", extra=0):
    """A transformer's output for each sequence, from one batch that is padded on that side."""
    width = max(map(len, tokens)) + extra
    ids = torch.full((len(tokens), width), getattr(network.config, "pad_token_id", None) or 0)
    mask = torch.zeros_like(ids)
    spans = [slice(0, len(each)) if side == "right" else slice(width - len(each), width) for each in tokens]
    for row, (each, span) in enumerate(zip(tokens, spans, strict=True)):
        ids[row, span], mask[row, span] = each, 1
    # MPNet finds the positions itself. The others would count the padding.
    positions = (
        {} if network.config.model_type == "mpnet" else {"position_ids": (mask.cumsum(1) - 1).clamp(0)}
    )
    result = network(input_ids=ids, attention_mask=mask, **positions)[0]
    return [result[row, span] for row, span in enumerate(spans)]


def alone(network, tokens):
    return [outputs(network, [each])[0] for each in tokens]


def check_batches(network, tokens):
    expected = alone(network, tokens)
    expect_same(outputs(network, tokens), expected, "padded on the right")
    expect_same(outputs(network, tokens, "left", extra=3), expected, "padded on the left")


def check_threads(network, tokens):
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found.append(outputs(network, tokens))
    finally:
        torch.set_num_threads(before)
    expect_same(*found, "one thread against two")


def check_decoding(network, tokens, steps=5):
    """Token by token from a batch that is padded on the left, against one pass over each sequence alone."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids, mask = (
        pad(x, True, padding_side="left") for x in (tokens, [torch.ones_like(each) for each in tokens])
    )
    settings = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    made = network.generate(
        ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **settings
    )
    whole = [torch.cat([each, new[-steps:-1]]) for each, new in zip(tokens, made.sequences, strict=True)]
    expect_same(torch.stack(made.logits, 1), [each[-steps:] for each in alone(network, whole)], "decoding")


def digest(tensors):
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()[:16]


def use_family(family):
    """Hides the better kernel families. It must come before the library's first use."""
    from tilemul_workers._engine import native

    better = tuple(native.FAMILIES[: native.FAMILIES.index(family)])
    native.FEATURES = frozenset(name for name in native.FEATURES if not name.startswith(better))
    if family == "portable":
        native.FEATURES &= {"portable", "numpy"}


def elsewhere(command, family):
    """The JSON that a command prints for a family, with PyTorch on its plainest instructions."""
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    return json.loads(subprocess.check_output([sys.executable, *command, family], env=environment))


def load(name):
    import sentence_transformers
    import transformers

    owner, kind = MODELS[name]
    if kind == "generator":
        return transformers.AutoModelForCausalLM.from_pretrained(
            f"{owner}/{name}", dtype=torch.float32
        ).eval()
    loader = (
        sentence_transformers.SentenceTransformer
        if kind == "embedder"
        else sentence_transformers.CrossEncoder
    )
    return loader(f"{owner}/{name}", device="cpu").eval()


def results(name, model, count=None, batch_size=4):
    """What its users ask of it, for the last few inputs or for all."""
    kind, last = MODELS[name][1], slice(count and -count, None)
    if kind == "generator":
        return outputs(model, sequences()[last])
    if kind == "embedder":
        return list(model.encode(TEXTS[last], batch_size=batch_size, convert_to_tensor=True))
    pairs = [("What is stored?", text) for text in TEXTS[last]]
    return list(model.predict(pairs, batch_size=batch_size, convert_to_tensor=True))


def sample_digest(name, model, family):
    """The portable kernels are slow, so they get only the shortest input."""
    return digest(results(name, model, 1 if family == "portable" else None))


def check(name, weights):
    import tilemul.torch
    from tilemul_workers import families

    plain = load(name)
    model = tilemul.torch.convert(copy.deepcopy(plain), weights)
    found = results(name, model)
    apart = distance(found, results(name, plain))
    expect(weights or apart <= TOLERANCE, f"it is {apart:.1e} from PyTorch")
    if MODELS[name][1] == "generator":
        network = model
        check_decoding(network, sequences())
    else:
        network = next(each for each in model.modules() if hasattr(each, "base_model")).base_model
        expect_same(results(name, model, batch_size=1), found, "batches of one")
    check_batches(network, sequences())
    check_threads(network, sequences())
    tried = [family for family in families() if family != "numpy"]
    for family in tried:
        other = elsewhere([__file__, name, *(["--weights", weights] if weights else []), "--family"], family)
        expect(other == sample_digest(name, model, family), f"the bits of the {family} kernels differ")
    print(
        f"{name}: {apart:.1e} from PyTorch, digest {digest(found)}, the same on {', '.join(tried)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_argument("--family", help="only print a digest of one model's results with these kernels")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if arguments.family:
        use_family(arguments.family)
        import tilemul.torch

        [name] = arguments.models
        model = tilemul.torch.convert(load(name), arguments.weights)
        print(json.dumps(sample_digest(name, model, arguments.family)))
    else:
        for name in arguments.models or MODELS:
            check(name, arguments.weights)


if __name__ == "__main__":
    main()
