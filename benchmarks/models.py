"""Converted models against PyTorch, ONNX Runtime and llama.cpp; and what quantizing costs."""

import contextlib
import copy
import functools
import gc
import multiprocessing
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import psutil

import tilemul
from benchmarks import real_data
from benchmarks.hardware import THREADS
from benchmarks.harness import Call, check, heading, normal, outcome_of, row, seconds_of, wait_until_idle
from benchmarks.model_peers import llama_cpp_generator, onnx_embedder
from tilemul_workers._machine.heap import trim

_EMBEDDER, _GENERATOR = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROUNDS = 5
_PROMPT, _STEPS = 4, 32  # tokens
_WINDOWS, _WINDOW = 8, 512  # of the text for perplexity
_DEFINITIONS = 2000


@contextlib.contextmanager
def at_equal_threads() -> Iterator[None]:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        yield


def _embedder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(_EMBEDDER, device="cpu").eval()


def _generator(*, fills_float32: bool = False):
    """SmolLM2 in float32. Its published weights fit bfloat16, unless they are nudged to fill float32."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(_GENERATOR, dtype=torch.float32).eval()
    for parameter in model.parameters() if fills_float32 else ():
        parameter.data.mul_(1 + 2**-20)
    return model


def _converted(model, weights: str | None = None):
    return tilemul.torch.convert(copy.deepcopy(model), weights)


def _rounds(sides: Mapping[str, Call], count: int) -> dict[str, list[float]]:
    """Each side's seconds for one of `count` items, in each round. The sides take turns."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(_ROUNDS):
        for name, call in sides.items():
            wait_until_idle()
            times[name].append(seconds_of(call) / count)
    return times


def _rows(case: str, times: Mapping[str, list[float]], ours: str, goals: Mapping[str, float | None]) -> None:
    for number, (peer, goal) in enumerate(goals.items()):
        row("the same" if number else case, outcome_of(times[ours], peer, times[peer]), goal)


def embedding(_: None) -> None:
    heading("all-MiniLM-L6-v2 through `encode`, for each WordNet entry")
    plain = _embedder()
    models = {"PyTorch": plain, "float32": _converted(plain), "int8": _converted(plain, "int8")}
    embedders = {
        name: lambda texts, size, model=model: model.encode(texts, batch_size=size)
        for name, model in models.items()
    }
    embedders["ONNX Runtime"] = onnx_embedder("model.onnx")
    embedders["ONNX Runtime int8"] = onnx_embedder("model_quantized.onnx")
    texts = real_data.entries()[::460][:256]
    for name, embed in embedders.items():
        check(embed(texts, 32), plain.encode(texts), 0.5 if "int8" in name else 1e-4)

    def one_at_a_time(embed) -> None:
        for text in texts[::4]:
            embed([text], 1)

    single = _rounds(
        {name: functools.partial(one_at_a_time, x) for name, x in embedders.items()}, len(texts) // 4
    )
    batched = _rounds({name: functools.partial(x, texts, 32) for name, x in embedders.items()}, len(texts))
    _rows("float32, one at a time", single, "float32", {"PyTorch": 1.3, "ONNX Runtime": None})
    _rows("float32, batches of 32", batched, "float32", {"PyTorch": 1, "ONNX Runtime": None})
    _rows("int8, one at a time", single, "int8", {"PyTorch": None, "ONNX Runtime int8": None})
    _rows("int8, batches of 32", batched, "int8", {"PyTorch": 1.4, "ONNX Runtime int8": None})


def _generate(model, prompts: np.ndarray, steps: int) -> np.ndarray:
    """Generates greedily, and gives the logits of the first step."""
    import torch

    ids = torch.from_numpy(prompts)
    settings = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    made = model.generate(
        ids, attention_mask=torch.ones_like(ids), output_logits=True, return_dict_in_generate=True, **settings
    )
    return made.logits[0].numpy()


def _decoding_times(generators: Mapping[str, Call], sequences: int) -> dict[str, list[float]]:
    """The seconds of a step. Each side's logits must follow the first side's."""
    prompts = np.arange(sequences * _PROMPT).reshape(sequences, _PROMPT) * 7 + 500
    first, *others = (generate(prompts, 3).ravel() for generate in generators.values())
    assert all(np.corrcoef(first, other)[0, 1] > 0.8 for other in others)
    return _rounds({name: functools.partial(x, prompts, _STEPS) for name, x in generators.items()}, _STEPS)


def decoding(_: None) -> None:
    heading("SmolLM2-135M through `generate`, for each step")
    plain = _generator()
    models = {"PyTorch": plain, "float32": _converted(plain), "int4": _converted(plain, "int4")}
    models["full"] = tilemul.torch.convert(_generator(fills_float32=True))
    generators = {name: functools.partial(_generate, model) for name, model in models.items()}
    generators |= {f"llama.cpp {kind}": llama_cpp_generator(plain, kind) for kind in ("F32", "Q4_0")}
    for sequences, goal in [(1, 1), (8, 1.3)]:
        times, case = _decoding_times(generators, sequences), f"{sequences} sequence{'s' * (sequences > 1)}"
        _rows(f"float32, {case}", times, "float32", {"PyTorch": goal, "llama.cpp F32": None})
        _rows("the same, with weights that do not fit bfloat16", times, "full", {"PyTorch": goal})
        _rows(f"int4, {case}", times, "int4", {"PyTorch": 1.7, "llama.cpp Q4_0": None})


def _random_llama():
    """TinyLlama's shape. Its layers share their float values, but each is quantized and packed on its own."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)

    @functools.cache
    def values(role: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.from_numpy(normal(*shape, seed=sum(role.encode())) * 0.005 + (len(shape) == 1))

    state = {name: values(name.split(".")[-2], tuple(x.shape)) for name, x in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    return model


def billion_weights(_: None) -> None:
    heading("A random Llama of 1.1 billion weights, for each step")
    model = _random_llama()
    generators = {"llama.cpp Q4_0": llama_cpp_generator(model, "Q4_0")}
    generators["int4"] = functools.partial(_generate, tilemul.torch.convert(model, "int4"))
    _rows("int4, 1 sequence", _decoding_times(generators, 1), "int4", {"llama.cpp Q4_0": 0.5})


def _resident_bytes() -> int:
    gc.collect()
    trim()
    return psutil.Process().memory_info().rss


def _bytes_of_a_generator(weights: str | None, is_converted: bool, fills_float32: bool) -> int:
    """How much this process grows by loading SmolLM2 and generating, once the code is imported."""
    import transformers.models.llama.modeling_llama  # noqa: F401

    with at_equal_threads():
        convert, before = tilemul.torch.convert, _resident_bytes()
        model = _generator(fills_float32=fills_float32)
        _generate(convert(model, weights) if is_converted else model, np.arange(_PROMPT)[None], 4)
        return _resident_bytes() - before


def model_memory(_: None) -> None:
    print("\n## SmolLM2-135M's resident memory\n\n| model | MiB | of PyTorch's | goal |\n|---|---|---|---|")
    cases = {
        "PyTorch float32": (None, False, False, None),
        "float32": (None, True, False, 2),
        "float32, with weights that do not fit bfloat16": (None, True, True, 2),
        "int8": ("int8", True, False, None),
        "int4": ("int4", True, False, 0.5),
    }
    with multiprocessing.get_context("spawn").Pool(THREADS, maxtasksperchild=1) as pool:
        sizes = pool.starmap(_bytes_of_a_generator, [case[:3] for case in cases.values()], chunksize=1)
    for (name, (*_case, goal)), size in zip(cases.items(), sizes, strict=True):
        verdict = "" if goal is None else f"{goal:g}x" + ", **short**" * (size > goal * sizes[0])
        print(f"| {name} | {size / 2**20:.0f} | {size / sizes[0]:.2f}x | {verdict} |")


def _variants(plain) -> Iterator[tuple[str, object]]:
    import torch

    yield "PyTorch float32", plain
    yield from ((weights, _converted(plain, weights)) for weights in ("int8", "int4"))
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        yield "PyTorch dynamic int8", torch.ao.quantization.quantize_dynamic(plain, {torch.nn.Linear})


def _perplexities() -> dict[str, float]:
    from transformers import AutoTokenizer

    text = "\n".join(real_data.entries()[::300])
    ids = AutoTokenizer.from_pretrained(_GENERATOR)(text, return_tensors="pt", verbose=False).input_ids
    windows = ids[0, : _WINDOWS * _WINDOW].reshape(_WINDOWS, 1, _WINDOW)

    def perplexity(model) -> float:
        logs = [model(x).logits[0, :-1].log_softmax(1).gather(1, x[0, 1:, None]).mean() for x in windows]
        return float(np.exp(-np.mean(logs)))

    return {name: perplexity(model) for name, model in _variants(_generator())}


def _nearest_definitions() -> dict[str, np.ndarray]:
    """For each word, the ten definitions that are nearest."""
    entries = real_data.entries()
    words, definitions = zip(
        *(x.split(": ", 1) for x in entries[:: len(entries) // _DEFINITIONS][:_DEFINITIONS]), strict=True
    )
    definitions = [text.partition('; "')[0] for text in definitions]  # the examples use the word
    return {
        name: tilemul.topk(model.encode(list(words)), model.encode(definitions).T, 10)[1]
        for name, model in _variants(_embedder())
    }


def model_quality(_: None) -> None:
    print("\n## What quantizing costs, on WordNet\n")
    print("| weights | perplexity | recall at 10 | float32's top 10 kept |\n|---|---|---|---|")
    perplexities, nearest = _perplexities(), _nearest_definitions()
    for name, found in nearest.items():
        recall = (found == np.arange(len(found))[:, None]).any(1).mean()
        shared = (found[:, :, None] == nearest["PyTorch float32"][:, None]).any(2).mean()
        print(f"| {name} | {perplexities[name]:.2f} | {recall:.1%} | {shared:.1%} |")


SUITES = {
    suite.__name__: suite for suite in (embedding, decoding, billion_weights, model_memory, model_quality)
}
CONTEXT = at_equal_threads
