"""LoRA adapters that peft wrote, against what peft computes."""

import dataclasses
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compiler.errors import InputError, UnsupportedError
from compiler.hub import adapter_config, checkpoint_files
from compiler.spec.variant import ModelSource
from tests import tiny
from tests.frontend.checkpoints import assert_computes, edit_json, float_checkpoint, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(folder, model, config=None, **settings):
    adapted = peft.get_peft_model(model, config or peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    adapted.save_pretrained(folder / "adapter")
    return adapted


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return float_checkpoint(tmp_path_factory.mktemp("base"), tie_word_embeddings=True, attention_bias=True)


@pytest.fixture
def adapter(tmp_path, base):
    trained(tmp_path, causal(base))
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 20}},
        {"use_dora": True, "target_modules": ["k_proj", "embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"bias": "all", "lora_bias": True},
        *({"init_lora_weights": name} for name in ("gaussian", "orthogonal", "mica", "nora", "pissa", "olora")),
        {"init_lora_weights": "pissa", "use_dora": True},
        {"ensure_weight_tying": True, "modules_to_save": ["embed_tokens"]},
        {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
        {"trainable_token_indices": list(range(5, 40, 2))},
        {"trainable_token_indices": {"embed_tokens": [1, 9, 7], "lm_head": [2, 9]}},
        {"trainable_token_indices": {"lm_head": list(range(40))}},
        {"target_parameters": ["q_proj.weight"], "target_modules": ["k_proj"]},
        {"use_bdlora": peft.BdLoraConfig(target_modules_bd_a=["q_proj"], target_modules_bd_b=["v_proj"], nblocks=2)},
        {"velora_config": peft.VeloraConfig()},
        {"monteclora_config": peft.MontecloraConfig()},
    ],
    ids=lambda settings: "-".join(f"{key}={value}"[:32] for key, value in settings.items()),
)
def test_it_is_merged_as_peft_computes_it(tmp_path, base, settings):
    adapted = trained(tmp_path, causal(base), **settings)
    subject = assert_computes(tmp_path / "adapter", adapted)
    assert subject.facts.task == "text-generation" and not subject.warnings


def test_gpt2s_transposed_layers_and_a_larger_vocabulary(tmp_path):
    model = causal(float_checkpoint(tmp_path, "gpt2"))
    model.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    adapted = trained(tmp_path, model, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
    assert_computes(tmp_path / "adapter", adapted)


def test_olora_on_gpt2_and_tokens_that_were_added_and_trained(tmp_path):
    model = causal(float_checkpoint(tmp_path, "gpt2"))
    model.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)
    settings = {"init_lora_weights": "olora", "trainable_token_indices": [tiny.VOCABULARY, tiny.VOCABULARY + 1]}
    assert_computes(tmp_path / "adapter", trained(tmp_path, model, fan_in_fan_out=True, **settings))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", {"target_parameters": ["experts.down_proj", "gate_up_proj"], "rank_pattern": {"down_proj": 2}}),
        ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
        ("gpt_oss", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], "target_modules": []}),
    ],
)
def test_experts_are_adapted_in_either_layout(tmp_path, model_type, settings):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    adapted = trained(tmp_path, causal(float_checkpoint(tmp_path, model_type, **sizes)), **settings)
    assert_computes(tmp_path / "adapter", adapted, captured=True)


def test_only_layers_that_the_model_lacks_are_left_out(adapter, base):
    file, tensors = adapter / "adapter_model.safetensors", load_file(adapter / "adapter_model.safetensors")
    save_file(
        {name.replace("layers.0.self_attn.v_proj", "layers.9.v_proj"): x.clone() for name, x in tensors.items()}, file
    )
    assert "left out" in load(adapter, task="text-generation").warnings[0]
    save_file({name.replace("v_proj", "experts.0.w1"): x.clone() for name, x in tensors.items()}, adapter / "other")
    (adapter / "other").replace(file)
    with pytest.raises(UnsupportedError, match=r"experts\.0\.w1\.lora_A, which that layer"):
        load(adapter, task="text-generation")


def test_every_field_of_pefts_config_is_followed_harmless_or_refused_on_purpose():
    refused = {
        "layer_replication",
        "alora_invocation_tokens",
        "use_qalora",
        "arrow_config",
        "kasa_config",
        "megatron_config",
    }
    known = {*adapter_config.AdapterConfig.__annotations__, *adapter_config._HARMLESS}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - known == refused


def test_convolutions(tmp_path):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    tiny.saved(tmp_path, tiny.build("AutoModelForImageClassification", "resnet", sizes), tiny.image_processor())
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    adapted = trained(tmp_path, model, target_modules=["convolution"])
    assert_computes(tmp_path / "adapter", adapted)


def test_a_new_head_brings_its_task_and_its_classes(tmp_path, base):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5, pad_token_id=3)
    adapted = trained(tmp_path, model, task_type="SEQ_CLS")
    subject = assert_computes(tmp_path / "adapter", adapted)
    assert (subject.facts.task, subject.facts.seeded_weights) == ("text-classification", [])


def test_an_adapter_beside_the_weights_is_merged_only_where_base_says_so(tmp_path, base):
    adapted = trained(tmp_path, causal(base))
    shutil.copytree(base, tmp_path / "adapter", dirs_exist_ok=True)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="someone/else")
    with pytest.raises(InputError, match=r"may include the adapter already.*`base`"):
        load(tmp_path / "adapter")
    for named in (base, tmp_path / "adapter"):
        assert_computes(tmp_path / "adapter", adapted, base=str(named))


def test_base_overrides_the_one_that_the_adapter_names(tmp_path, base):
    adapted = trained(tmp_path, causal(base))
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="/gone/base")
    with pytest.raises(InputError, match=r"/gone/base, is a folder that is not here.*`base`"):
        load(tmp_path / "adapter")
    assert_computes(tmp_path / "adapter", adapted, base=str(base))
    with pytest.raises(InputError, match=r"q_proj by a matrix of \[64, 64\].*\[64, 32\]"):
        load(tmp_path / "adapter", base=str(float_checkpoint(tmp_path, hidden_size=32)))
    with pytest.raises(InputError, match=r"GPT2Model has no place for the adapter's tensor .*q_proj"):
        load(tmp_path / "adapter", base=str(float_checkpoint(tmp_path / "other", "gpt2")))


def test_an_uploaded_adapter_never_names_a_local_folder(adapter, base):
    with pytest.raises(InputError, match="`base`"):
        checkpoint_files.base_of(adapter, ModelSource(id="owner/adapter"))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/base", revision="v2")
    origin = checkpoint_files.base_of(adapter, ModelSource(id="owner/adapter"))
    assert (origin.location, origin.revision) == ("owner/base", "v2")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "kind IA3"),
        *(({"init_lora_weights": name}, name) for name in ("pissa_niter_4", "corda", "astra", "loftq", "lora_ga")),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_later_invention": True}, "a_later_invention"),
    ],
)
def test_other_kinds_are_refused_by_name(adapter, settings, named):
    edit_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(UnsupportedError, match=named):
        checkpoint_files.refuse_unsupported(adapter, "it", [])


def test_damage_names_the_tensor(adapter):
    file = adapter / "adapter_model.safetensors"
    edit_json(adapter / "adapter_config.json", r=8)
    with pytest.raises(InputError, match=r"q_proj\.lora_A has rank 4"):
        load(adapter)
    save_file({name: x.clone() for name, x in load_file(file).items() if "q_proj.lora_B" not in name}, file)
    with pytest.raises(InputError, match=r"lacks the tensor .*q_proj\.lora_B"):
        load(adapter)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"truncated.*v_proj\.lora_B"):
        load(adapter)


def test_a_quantized_base_keeps_its_integers(tmp_path, base):
    from torchao.quantization import Int8WeightOnlyConfig

    config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config).save_pretrained(tmp_path)
    adapted = trained(tmp_path, causal(tmp_path))
    model = assert_computes(tmp_path / "adapter", adapted, captured=True).calibration_program.module.model
    assert torch.int8 in {x.dtype for x in model.model.layers[0].self_attn.q_proj.buffers()}
