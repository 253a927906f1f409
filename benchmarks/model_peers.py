"""Whole models in other runtimes: an embedder in ONNX Runtime, and a Llama in llama.cpp."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.hardware import THREADS

_ONNX_EMBEDDER = "Xenova/all-MiniLM-L6-v2"
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_CONTEXT = 256  # tokens, for each sequence


def onnx_embedder(file: str) -> Callable[[list[str], int], np.ndarray]:
    """Embeds texts in batches of a size. It tokenizes, sorts and pools as sentence-transformers does."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_ONNX_EMBEDDER, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(_ONNX_EMBEDDER, f"onnx/{file}"), options)

    def embed(texts: list[str], batch_size: int) -> np.ndarray:
        order, vectors = np.argsort([-len(text) for text in texts]), np.empty((len(texts), 384), np.float32)
        for batch in np.split(order, range(batch_size, len(texts), batch_size)):
            encoded = tokenizer.encode_batch([texts[at] for at in batch])
            ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[
                0
            ]
            vectors[batch] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def _write_gguf(model, type_name: str, path: Path) -> None:
    """A float32 `LlamaForCausalLM`, without a vocabulary. A tied table gets 8 bits, as in llama-quantize."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    encoded = {}  # layers may share their values
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        is_tied = config.tie_word_embeddings and "embed_tokens" in name and type_name != "F32"
        kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else "Q8_0" if is_tied else type_name]
        if (key := parameter.data_ptr()) not in encoded:
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
                values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2)
            encoded[key] = gguf.quants.quantize(values.reshape(parameter.shape), kind)
        own_name = functools.reduce(lambda text, pair: text.replace(*pair), _GGUF_NAMES.items(), name)
        writer.add_tensor(own_name, encoded[key], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_generator(model, type_name: str) -> Callable[[np.ndarray, int], np.ndarray]:
    """Generates so many tokens greedily for up to 8 prompts, and gives the logits of the first step."""
    import llama_cpp as cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, type_name, path := Path(folder, "model.gguf"))
        loaded = cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params())
    settings, vocabulary = cpp.llama_context_default_params(), model.config.vocab_size
    settings.n_ctx, settings.n_seq_max = 8 * _CONTEXT, 8
    settings.n_threads = settings.n_threads_batch = THREADS
    context, batch = cpp.llama_init_from_model(loaded, settings), cpp.llama_batch_init(_CONTEXT, 0, 1)

    def logits(tokens: np.ndarray, start: int) -> np.ndarray:
        batch.n_tokens = tokens.size
        for at, ((row, column), token) in enumerate(np.ndenumerate(tokens)):
            batch.token[at], batch.pos[at], batch.n_seq_id[at] = token, start + column, 1
            batch.seq_id[at][0], batch.logits[at] = row, column == tokens.shape[1] - 1
        assert cpp.llama_decode(context, batch) == 0
        return np.ctypeslib.as_array(cpp.llama_get_logits(context), (len(tokens), vocabulary))

    def generate(prompts: np.ndarray, steps: int) -> np.ndarray:
        cpp.llama_memory_clear(cpp.llama_get_memory(context), False)
        first = last = logits(prompts, 0).copy()
        for position in range(prompts.shape[1], prompts.shape[1] + steps - 1):
            last = logits(last.argmax(1)[:, None], position)
        return first

    return generate
