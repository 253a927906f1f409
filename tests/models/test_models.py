"""Converted transformers: near PyTorch's outputs, with the same bits however they are run."""

import copy
import functools
import string

import pytest
import sentence_transformers
import torch
import transformers

from tests.models import small
from tilemul.torch import convert
from tilemul.torch._norms import RmsNorm
from tilemul_workers import families
from tools import check_models as check

TOKENS = check.sequences()
every_kind = pytest.mark.parametrize("kind", small.KINDS)
every_width = pytest.mark.parametrize("weights", [None, "int8", "int4"])


@functools.cache
def converted(kind, weights):
    return convert(small.build(kind), weights)


@every_kind
@pytest.mark.parametrize(
    ("weights", "least", "most"), [(None, 0, 1e-5), ("int8", 1e-4, 0.05), ("int4", 0.01, 0.6)]
)
def test_a_model_is_near_pytorchs(kind, weights, least, most):
    found, expected = (check.outputs(each, TOKENS) for each in (converted(kind, weights), small.build(kind)))
    assert least <= check.distance(found, expected) < most


@every_kind
@every_width
def test_batches_padding_and_threads_move_no_bit(kind, weights):
    check.check_batches(converted(kind, weights), TOKENS)
    check.check_threads(converted(kind, weights), TOKENS)


def test_pytorch_alone_fails_that_check():
    with pytest.raises(AssertionError, match="bits"):
        check.check_batches(small.build("llama"), TOKENS)


@pytest.mark.parametrize("kind", small.GENERATORS)
@every_width
def test_decoding_has_the_bits_of_one_pass(kind, weights):
    check.check_decoding(converted(kind, weights), TOKENS)


@pytest.mark.parametrize("kind", ["bert", *small.GENERATORS])
def test_attention_that_is_spelled_out_keeps_its_bits_too(kind):
    check.check_batches(convert(small.build(kind, attn_implementation="eager")), TOKENS)


def test_the_plainest_kernels_of_both_libraries_give_the_same_bits():
    assert "portable" in families()
    assert check.elsewhere(["-m", "tests.models.small"], "portable") == small.digests()


@pytest.mark.parametrize(
    "rope",
    [{"rope_type": "default"}, {"rope_type": "linear", "factor": 3.0}, {"rope_type": "yarn", "factor": 2.0}],
)
def test_rotary_frequencies_do_not_depend_on_the_machine_that_built_the_model(rope):
    here, there = (small.build("llama", rope_parameters=rope | {"rope_theta": 1e5}) for _ in range(2))
    frequencies = there.model.rotary_emb.inv_freq
    frequencies.copy_(frequencies.nextafter(torch.tensor(2.0)))
    check.expect_same(check.outputs(convert(there), TOKENS), check.outputs(convert(here), TOKENS), "rebuilt")


def test_frequencies_that_were_changed_on_purpose_are_kept():
    model = small.build("llama")
    expected = model.model.rotary_emb.inv_freq.mul_(0.999).clone()
    assert torch.equal(convert(model).model.rotary_emb.inv_freq, expected)


def test_an_rms_norm_is_known_by_its_formula():
    model = small.build("llama")

    class LlamaRMSNorm(type(model.model.norm)):
        def forward(self, x):
            return self.weight * x * torch.rsqrt(x.clamp(max=1e6).pow(2).mean(-1, keepdim=True) + 1)

    model.model.norm = LlamaRMSNorm(72)
    plain, model = copy.deepcopy(model), convert(model)
    assert type(model.model.layers[0].input_layernorm.forward) is RmsNorm
    assert type(model.model.norm.forward) is not RmsNorm
    for each in (plain, model):
        each.model.layers[0].input_layernorm.variance_epsilon = 0.5
    assert check.distance(check.outputs(model, TOKENS), check.outputs(plain, TOKENS)) < 1e-5


class OptionalNorm(torch.nn.Module):
    """An RMS norm, unless it is given a gate or has an offset."""

    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.arange(8.0)), 1e-6

    def forward(self, x, gate=None):
        if gate is not None:
            x = x * gate
        y = self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))
        return y + self.offset if hasattr(self, "offset") else y


def test_an_rms_norm_keeps_its_optional_arguments_and_attributes():
    x, gate = torch.linspace(-2, 3, 48).reshape(2, 3, 8)
    plain, fused = OptionalNorm(), convert(OptionalNorm())
    assert type(fused.forward) is RmsNorm
    fused.dropout_rate = 0.1
    torch.testing.assert_close(fused(x), plain(x))
    torch.testing.assert_close(fused(x, gate), plain(x, gate))
    torch.testing.assert_close(fused(gate=gate, x=x), plain(x, gate))
    plain.register_buffer("offset", torch.ones(8))
    torch.testing.assert_close(convert(copy.deepcopy(plain))(x), plain(x))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "min_p": 0.01},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_every_way_to_generate_gives_pytorchs_tokens(settings):
    made = []
    for model in (small.build("llama"), converted("llama", None)):
        torch.manual_seed(0)
        made.append(model.generate(TOKENS[1][None], max_new_tokens=6, **settings))
    assert torch.equal(*made)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_model_is_widened(dtype):
    narrow = small.build("llama").to(dtype)
    expected = check.outputs(copy.deepcopy(narrow).float(), TOKENS)
    assert check.distance(check.outputs(convert(narrow), TOKENS), expected) < 1e-5


@every_width
def test_an_encoder_with_a_decoder(weights):
    config = transformers.T5Config(
        vocab_size=101, d_model=32, d_kv=8, d_ff=64, num_layers=1, decoder_start_token_id=0
    )
    model = convert(small.randomized(transformers.T5ForConditionalGeneration(config)), weights)
    ids = torch.nn.utils.rnn.pad_sequence(TOKENS[1:3], batch_first=True)
    settings = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    together, alone = (
        model.generate(ids, attention_mask=ids > 0, **settings),
        model.generate(ids[:1, :7], **settings),
    )
    assert torch.equal(torch.stack(together.logits)[:, :1], torch.stack(alone.logits))


def saved(folder, name):
    """A folder with a small BERT, and a tokenizer of single letters."""
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    transformers.BertTokenizer(
        {word: at for at, word in enumerate(words)}, model_max_length=300
    ).save_pretrained(folder)
    small.build("bert", name=name, num_labels=1).save_pretrained(folder)
    return str(folder)


@every_width
def test_sentence_transformers_embeds_a_text_alike_in_any_batch(tmp_path, weights):
    model = sentence_transformers.SentenceTransformer(saved(tmp_path, "BertModel"), device="cpu")
    encode = functools.partial(
        lambda **more: model.encode(check.TEXTS, convert_to_tensor=True, **more), normalize_embeddings=True
    )
    expected = encode()
    assert convert(model, weights) is model
    assert check.distance(encode(), expected) < (0.3 if weights else 1e-5)
    check.expect_same(encode(batch_size=1), encode(), "batches of one")


def test_a_cross_encoder_and_a_pipeline(tmp_path):
    folder, pairs = saved(tmp_path, "BertForSequenceClassification"), [("a b", text) for text in check.TEXTS]
    ranker = sentence_transformers.CrossEncoder(folder, device="cpu")
    expected = ranker.predict(pairs)
    assert convert(ranker).predict(pairs) == pytest.approx(expected, abs=1e-5)
    assert ranker.predict(pairs, batch_size=1).tolist() == ranker.predict(pairs).tolist()
    classify = transformers.pipeline("text-classification", folder, device="cpu", truncation=True)
    expected = [each["score"] for each in classify(check.TEXTS)]
    convert(classify.model)
    assert [each["score"] for each in classify(check.TEXTS)] == pytest.approx(expected, abs=1e-5)
    assert classify(check.TEXTS, batch_size=4) == classify(check.TEXTS)


@every_width
def test_a_converted_model_is_saved_for_plain_pytorch(tmp_path, weights):
    converted("llama", weights).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(
        torch.equal(loaded[name], each) for name, each in converted("llama", weights).state_dict().items()
    )
