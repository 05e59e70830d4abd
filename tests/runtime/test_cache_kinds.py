"""Every kind of state gives transformers' tokens, at every length up to the cache."""

import random

import numpy as np
import pytest
import torch

from compiler.data.records import passages
from compiler.errors import UnsupportedError
from compiler.runtime.session import Session
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.runtime.test_generation import PROMPT, greedy, language_model
from tests.subjects import subject_from_transformers

SIZES = {"sequence_length": (4,), "kv_cache": 18}
LFM2 = {**tiny.DECODER, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]}
MAMBA = {**tiny.TEXT, "state_size": 4, "time_step_rank": 2}
MAMBA2 = {**tiny.TEXT, "num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 4}
JAMBA = {**tiny.DECODER, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
ONE_LAYER = {**tiny.DECODER, "num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": 8}
DYNAMIC_NTK = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [4.0, 9.0], "rope_theta": 10.0}


def fresh_greedy(model, ids, count):
    """transformers keeps the frequencies of its longest text until it sees a short one."""
    model(torch.tensor([[5]]))
    return greedy(model, ids, count)


def assert_same_tokens(model, bundle, lengths=(1, 4, 7, 16)):
    prompts = [PROMPT[-length:] for length in lengths]
    for prompt in prompts:
        count = 19 - len(prompt)
        assert bundle.generate(prompt, max_new_tokens=count) == fresh_greedy(model, prompt, count)
    assert bundle.generate(prompts, max_new_tokens=3) == [fresh_greedy(model, prompt, 3) for prompt in prompts]


def inputs_of(bundle, role):
    return {x.name: x.shape for x in bundle.with_role(role)[0].inputs}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    model = language_model("jamba", JAMBA)
    return model, bundle_of(model, None, tmp_path_factory.mktemp("hybrid"), **SIZES)


def test_a_convolution_a_recurrence_and_attention(hybrid):
    model, bundle = hybrid
    caches = ["past.0.conv", "past.0.recurrent", "past.1.key", "past.1.value"]
    assert list(inputs_of(bundle, "prefill")) == ["input_ids", "position_ids", "valid_tokens", *caches]
    assert list(inputs_of(bundle, "decode")) == ["input_ids", "position_ids", *caches]
    assert_same_tokens(model, bundle)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sizes", "keys"),
    [
        ("lfm2", LFM2, {"batch_size": (2,), "cache_logits": "last", "target": "tosa"}),
        ("mamba2", MAMBA2, {"batch_size": (2,)}),
    ],
)
def test_rows_of_unequal_lengths_leave_their_filler_out(tmp_path, model_type, sizes, keys):
    model = language_model(model_type, sizes)
    assert_same_tokens(model, bundle_of(model, None, tmp_path, **SIZES, **keys))


@pytest.mark.slow
def test_keys_that_stand_for_groups_of_tokens(tmp_path):
    index = {"n_heads": 8, "kv_heads": 1, "head_dim": 8, "budget": 6, "compress_ratio": 3}
    sizes = ONE_LAYER | {f"indexer_{name}": size for name, size in index.items()} | {"max_position_embeddings": 32}
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    model = language_model("qwen4_text", sizes, layer_types=["indexed_attention"], rope_parameters=rotary)
    bundle = bundle_of(model, None, tmp_path, **SIZES)
    assert {"valid_tokens", "past.0.indexer", "past.0.indexer_tail"} < inputs_of(bundle, "prefill").keys()
    assert_same_tokens(model, bundle)


def test_state_that_the_model_keeps_itself_starts_from_its_own_first_value(tmp_path):
    model = language_model("rwkv", {**tiny.TEXT, "num_hidden_layers": 2, "context_length": 32})
    with torch.no_grad():
        model.rwkv.blocks[0].attention.time_first.fill_(-200)  # from a state of zeros, this gives NaN
    assert_same_tokens(model, bundle_of(model, None, tmp_path, **SIZES), lengths=(1, 7))
    with pytest.raises(UnsupportedError, match="mixes the rows of a batch"):
        subject_from_transformers(model, None, Variant.of(batch_size=(2,), **SIZES))


def test_positions_are_those_of_generate(tmp_path):
    model = language_model("roberta", tiny.TEXT, is_decoder=True)
    assert_same_tokens(model, bundle_of(model, None, tmp_path, **SIZES), lengths=(1, 7))


@pytest.mark.slow
def test_a_recurrence_under_a_recipe_that_rounds_activations(tmp_path):
    model = tiny.build("AutoModelForCausalLM", "mamba2", MAMBA2)
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, quantize="int8-static", **SIZES)
    expected = model(torch.tensor([PROMPT[:3]])).logits[0].detach().numpy()
    found = bundle.program("prefill")(input_ids=[PROMPT[:4]], position_ids=[[0, 1, 2, 3]], valid_tokens=[3])
    assert np.linalg.norm(found["logits"][0, :3] - expected) < 0.1 * np.linalg.norm(expected)


def test_dynamic_ntk_past_its_limit(tmp_path):
    model = language_model("llama", ONE_LAYER, rope_parameters=DYNAMIC_NTK)
    bundle = bundle_of(model, None, tmp_path, batch_size=(2,), **SIZES)
    assert "prompt_length" in inputs_of(bundle, "prefill")
    assert_same_tokens(model, bundle, lengths=(3, 8, 9, 16))


def test_a_rotary_rule_that_the_cache_never_reaches_adds_no_input():
    model = language_model("llama", ONE_LAYER, rope_parameters=DYNAMIC_NTK, max_position_embeddings=18)
    prefill, _ = subject_from_transformers(model, None, Variant.of(**SIZES)).programs
    assert prefill.input_names == ["input_ids", "position_ids", "past.0.key", "past.0.value"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["phi3", "llama"])
def test_long_rope_whether_or_not_the_model_reads_its_text_again(tmp_path, model_type):
    limit = {"original_max_position_embeddings": 8}
    own = limit if model_type == "phi3" else {}
    model = language_model(model_type, tiny.DECODER, rope_parameters=LONG_ROPE | limit, **own)
    bundle = bundle_of(model, None, tmp_path, **SIZES)
    assert bundle.spec.model.generation.refills_cache == (model_type == "phi3")
    assert_same_tokens(model, bundle, lengths=(3, 8, 9, 16))


def test_a_model_that_is_wrong_only_near_the_end_of_its_cache_is_refused():
    def late_change(module, args, kwargs):
        cache = kwargs["cache"]
        if cache is not None and isinstance(cache.get_seq_length(), int) and cache.get_seq_length() > 400:
            return args, kwargs | {"hidden_states": -kwargs["hidden_states"]}

    model = language_model("llama", max_position_embeddings=512)
    model.model.layers[0].self_attn.register_forward_pre_hook(late_change, with_kwargs=True)
    with pytest.raises(UnsupportedError, match="other logits"):
        subject_from_transformers(model, None, Variant.of(sequence_length=(4,), kv_cache=512))


@pytest.fixture
def prefilled(monkeypatch):
    """The first position of each call of a prefill."""
    starts, call = [], Session.call

    def counting(self, name, given):
        starts.extend([int(np.min(given["position_ids"]))] * (name == "prefill"))
        return call(self, name, given)

    monkeypatch.setattr(Session, "call", counting)
    return starts


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = language_model("llama")
    return model, bundle_of(model, None, tmp_path_factory.mktemp("plain"), **SIZES)


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_later_turn_reads_only_its_new_tokens(kind, request, prefilled):
    model, bundle = request.getfixturevalue(kind)
    first = [7, *PROMPT[:5]]
    later = [*first, *bundle.generate(first, max_new_tokens=5), 9, 10]
    prefilled.clear()
    assert bundle.generate(later, max_new_tokens=3) == greedy(model, later, 3)
    assert prefilled == [10]


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_no_earlier_turn_changes_an_answer(kind, request):
    (model, bundle), draw = request.getfixturevalue(kind), random.Random(0)
    text, unfinished = [], bundle.stream(PROMPT[:6], max_new_tokens=8)
    begun = [next(unfinished)]
    for _ in range(20):
        kept = text[: draw.choice([len(text), draw.randint(0, len(text))])]
        prompt = [*kept, *draw.choices(range(5, 99), k=draw.randint(not kept, 4))][:16]
        answer = bundle.generate(prompt, max_new_tokens=3)
        assert answer == greedy(model, prompt, 3)
        text = prompt + answer
    assert [*begun, *unfinished] == greedy(model, PROMPT[:6], 8)


def test_samples_take_no_space_for_empty_slots_or_repeated_caches(tmp_path):
    model = language_model("llama", ONE_LAYER, head_dim=64, max_position_embeddings=2048)
    bundle_of(model, None, tmp_path, sequence_length=(4,), kv_cache=2048)
    files = [file.stat() for file in tmp_path.glob("samples/*/p*.0.*.npy")]
    on_disk = sum({file.st_ino: 512 * file.st_blocks for file in files}.values())
    assert on_disk < sum(file.st_size for file in files) / 50
    assert np.load(tmp_path / "samples/decode.2/present.0.key.npy")[0, 0, :7].any(1).tolist() == [True] * 6 + [False]


@pytest.mark.slow
def test_a_narrow_cache_that_costs_more_than_the_budget_is_degraded(tmp_path):
    model, tokenizer = (
        tiny.build("AutoModelForCausalLM", "llama", ONE_LAYER | {"head_dim": 4}),
        tiny.tokenizer(causal=True),
    )
    ids = torch.tensor([tokenizer(text).input_ids[:4] for text in passages()])
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):  # a model that has learned nothing has nothing to lose
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():  # one large channel takes the whole range of int8 from the others
        model.model.layers[0].self_attn.v_proj.weight[::4] *= 1e3
        model.model.layers[0].self_attn.o_proj.weight[:, ::4] /= 1e3
    bundle = bundle_of(model, tokenizer, tmp_path, cache_dtype="int8", max_loss=0.02, **SIZES)
    assert bundle.status == "degraded" and "kv_cache.dtype" in " ".join(bundle.manifest["warnings"])
