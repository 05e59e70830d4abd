import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import InputError
from compiler.spec import entries
from compiler.spec.recipes import RECIPES
from compiler.spec.targets import TARGETS
from compiler.spec.variant import Variant
from pipelines import model_list
from tests.pipelines.commands import ROOT

SCHEMA = json.loads((ROOT / "pipelines/schemas/model-list.schema.json").read_text())
LIST = """\
defaults:
  targets: [tosa, stablehlo]
  quantize: [none, int8-dynamic]
models:
  - acme/plain
  - id: acme/net
    name: café
    task: text-generation
    quantize: int8-weight
    sequence_length: [64, 16]
    max_loss: 0.05
    allow_missing_weights: true
  - factory: nets.py:build
"""
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("list") / "list.yaml"

    def load(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return model_list.load(str(file))

    load.folder = file.parent
    return load


def test_an_entry_becomes_one_variant_for_each_recipe_and_target(load):
    variants = load(LIST).variants
    assert [variant.label for variant in variants if variant.target.name == "tosa"] == [
        "acme--plain/none/tosa",
        "acme--plain/int8-dynamic/tosa",
        "café/int8-weight/tosa",
        "nets--build/none/tosa",
        "nets--build/int8-dynamic/tosa",
    ]
    assert [variant.recipe.max_loss for variant in variants[:4]] == [None, None, 0.02, 0.02]
    assert variants[5] == Variant.of(
        name="café", id="acme/net", task="text-generation", quantize="int8-weight", target="stablehlo",
        sequence_length=(16, 64), max_loss=0.05, allow_missing_weights=True,
    )  # fmt: skip
    assert variants[-1].source.factory == f"{load.folder}/nets.py:build"


@pytest.mark.parametrize(
    "saved",
    [
        *(LIST.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        LIST.replace("\n", "\r\n"),
        LIST.replace("\n", "\n\n") + "  -\n",
        LIST.replace("  ", "\u00a0\u00a0"),
        LIST.replace("tosa", "TOSA").replace("quantize", "Quantize").replace("int8-dynamic", "INT8_dynamic"),
        LIST.replace("[tosa, stablehlo]", "tosa, StableHLO").replace("sequence_length", "sequence-length"),
        LIST.replace("64", '"64"').replace("0.05", "'5e-2'").replace("true", '"Yes"'),
        LIST.replace("0.05", "5%"),
        LIST.replace("acme/plain", "https://huggingface.co/acme/plain/tree/main?library=transformers"),
        LIST.replace("acme/net", "hf.co/acme/net/blob/main/config.json"),
        LIST.replace("nets.py", ".\\nets.py"),
        json.dumps(yaml.safe_load(LIST)),
    ],
    ids=lambda saved: "",
)
def test_a_list_means_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load(LIST)


def test_text_is_not_taken_for_a_number_except_under_config(load):
    (variant,) = load("""
models:
  - {id: a/b, name: no, revision: 0123456, targets: stablehlo, stablehlo: {version: 1.10},
     config: {layers: 2, eps: 1e-5, causal: false, act: gelu, label: "2", rope: null}}
""").variants
    assert (variant.name, variant.source.revision, variant.target.stablehlo_version) == ("no", "0123456", "1.10.0")
    assert variant.source.config == {
        "layers": 2,
        "eps": 1e-5,
        "causal": False,
        "act": "gelu",
        "label": "2",
        "rope": None,
    }


def test_an_entry_overrides_defaults_and_merged_keys(load):
    first, second = load("""
defaults: {targets: tosa, quantize: fp16, max_loss: 0.5, config: {a: 1}}
models:
  - &base {id: a/b, sequence_length: 8, max_loss: null, config: {b: 2}}
  - {<<: *base, id: "https://huggingface.co/a/c/tree/v2"}
""").variants
    assert (first.recipe.max_loss, first.source.config) == (None, {"a": 1, "b": 2})
    assert (second.source.id, second.source.revision, second.shapes.sequence_length) == ("a/c", "v2", (8,))


def test_a_cache_is_a_length_or_a_section(load):
    variants = load("""
defaults: {targets: tosa, kv_cache: {dtype: BFloat16}}
models: [{id: a/b, kv_cache: 8}, {id: a/c, kv_cache: {length: 4, logits: last}}, {id: a/d, kv_cache: off}]
""").variants
    found = [(each.shapes.kv_cache, each.shapes.cache_dtype, each.shapes.cache_logits) for each in variants]
    assert found == [(8, "bfloat16", None), (4, "bfloat16", "last"), (None, None, None)]
    with pytest.raises(InputError, match="add the cache's `length`"):
        load("models: [{id: a/b, kv_cache: {dtype: int8}}]")


def test_dynamic_axes_are_for_stablehlo_and_survive_a_manifest(load):
    (variant,) = load("models: [{id: a/b, dynamic_axes: {x: {0: rows, -1: width}}}]").variants
    assert (variant.target.name, variant.shapes.dynamic_axes) == ("stablehlo", {"x": {0: "rows", -1: "width"}})
    assert Variant.from_given(variant.given()) == variant


def test_an_npu_reaches_only_the_integer_recipe(load):
    variants = load("models: [{id: a/b, targets: tosa, quantize: [none, int8-integer], npu: Ethos_U55_128}]").variants
    assert [variant.recipe.npu for variant in variants] == [None, "ethos-u55-128"]
    with pytest.raises(InputError, match="set `quantize` to int8-integer"):
        load("models: [{id: a/b, npu: ethos-u55-128}]")


def test_local_paths_are_relative_to_the_list(load):
    (load.folder / "runs/best").mkdir(parents=True)
    variants = load("defaults: {targets: tosa}\nmodels: [runs/best, ./absent, net.pt2, /models/far]").variants
    assert [(variant.name, variant.source.id) for variant in variants] == [
        ("runs--best", f"{load.folder}/runs/best"),
        ("absent", f"{load.folder}/absent"),
        ("net.pt2", f"{load.folder}/net.pt2"),
        ("far", "/models/far"),
    ]


def test_impossible_combinations_are_skipped_with_a_note(load):
    result = load("models: [{id: a/b, quantize: int8-integer}, {id: a/c, batch_size: dynamic}]")
    assert [each.label for each in result.variants] == ["a--b/int8-integer/tosa", "a--c/none/stablehlo"]
    assert "a--b: int8-integer on stablehlo is skipped" in result.notes[0]
    assert "buckets" in result.notes[1]


BOMB = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 12))
REFUSALS = {
    "models: [{id: a/b, quantise: none}]": "entry 1 ('a/b', line 1): unknown key 'quantise'. Did you mean 'quantize'?",
    "models: [a/a, {id: a/b, quantize: int8-dinamic}]": "entry 2 ('a/b', line 1): key 'quantize': unknown recipe",
    "models: [{id: a/b, targets: stableho}]": "Did you mean 'stablehlo'?",
    "models: [{id: a/b, task: text-generaton}]": "Did you mean 'text-generation'?",
    "models: [{id: a/b, tosa: {extension: []}}]": "Did you mean 'extensions'?",
    "model: [a/b]": "Did you mean 'models'?",
    "defaults: {batchsize: 2}\nmodels: [a/b]": "defaults: unknown key 'batchsize'",
    "models:\n  - id: a/b\n    id: a/c": "line 3: duplicate key 'id'",
    "models: [{id: a/b, ID: a/c}]": "duplicate key 'id'",
    "models: [a/b, {id: a/c, name: A--B}]": "duplicate name 'A--B', which entry 1 ('a/b') has too",
    "models: [{id: a/b, factory: n.py:f}]": "exactly one of",
    "models: [{factory: n.py}]": "file.py:function",
    "models: [{id: ./b, revision: v1}]": "only a model on the Hub",
    "models: [{id: a/b, name: ../up}]": "one folder's name",
    "models: [{id: a/b, name: index.json}]": "itself uses",
    "models: [{id: a/b, batch_size: 0}]": "1 or more",
    "models: [{id: a/b, sequence_length: 1.000}]": "ambiguous",
    "models: [{id: a/b, sequence_length: 1000000}]": "over the limit",
    "models: [{id: a/b, max_loss: '0,02'}]": "a point for decimals",
    "models: [{id: a/b, max_loss: .nan}]": "expected a number",
    "models: [{id: a/b, kv_cache: true}]": "length in tokens",
    "models: [{id: a/b, quantize: int8-integer, targets: linalg}]": "nothing is left",
    "models: [https://huggingface.co/datasets/a/b]": "address of a model",
    "models: [!!python/object/apply:os.getcwd []]": "is not allowed",
    "models:\n\t- a/b": "spaces, not tabs",
    "```yaml\nmodels: [a/b]\n```": "remove the lines of backticks",
    "models: &loop [*loop]": "nested deeper",
    "models: " + "[" * 50_000: "nest",
    BOMB: "aliases expanded",
    "#" * (1 << 20) + "\nmodels: [a/b]": "1 MiB",
    "models:\n" + "".join(f"- a/m{number}\n" for number in range(2501)): "5000 variants",
    "": "expected `models:`",
    "models: []": "must be followed",
}


@pytest.mark.parametrize("text", REFUSALS, ids=REFUSALS.values())
def test_a_bad_list_is_refused_with_its_cause(load, text):
    with pytest.raises(InputError, match=re.escape(REFUSALS[text])):
        load(text)


def test_all_wrong_entries_are_named_at_once(load):
    with pytest.raises(InputError, match=r"(?s)entry 1.*entry 3"):
        load("models: [{id: a/a, bad: 1}, a/b, {id: a/c, worse: 1}]")


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12)
words = st.sampled_from([*RECIPES, *TARGETS, "dynamic", "..", "a/b", "n.py:f", "8", "version", "extensions", "text"])
anything = st.recursive(scalars | words, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=4)


@seeded
@given(st.dictionaries(st.sampled_from(entries.TOP_KEYS), anything, max_size=2))
def test_any_entry_is_refused_or_gives_options_that_survive_as_a_task_parameter(load, keys):
    try:
        variants = load(yaml.safe_dump({"models": [{"id": "a/b", **keys}]})).variants
    except InputError:
        return
    for variant in variants:
        assert Variant.from_given(json.loads(json.dumps(variant.given()))) == variant
        assert Path("/out", variant.name).resolve().parent == Path("/out")


@seeded
@given(st.integers(0, len(LIST)), st.integers(0, 12), st.binary(max_size=4))
def test_a_damaged_list_is_refused_or_read_but_never_crashes(load, start, length, inserted):
    whole = LIST.encode()
    try:
        assert load(whole[:start] + inserted + whole[start + length :]).variants
    except InputError as error:
        assert "list.yaml" in str(error)


@pytest.mark.parametrize("name", ["models", "reference", "zoo"])
def test_the_shipped_lists_load_and_fit_the_schema(name):
    file = ROOT / "configs" / f"{name}.yaml"
    assert model_list.load(str(file)).variants
    jsonschema.validate(yaml.safe_load(file.read_text()), SCHEMA)


def test_the_schema_and_the_docs_know_every_key():
    keys = SCHEMA["$defs"]["Entry"]["properties"]
    assert set(keys) == set(entries.TOP_KEYS)
    page = (ROOT / "docs/model-list.md").read_text()
    assert [word for word in (*keys, *RECIPES) if f"`{word}`" not in page] == []


def test_without_a_list_here_the_packaged_copy_is_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    packaged = model_list.load("")
    assert "packaged copy" in packaged.notes[0]
    assert packaged.variants == model_list.load(str(ROOT / "configs/models.yaml")).variants


@pytest.mark.parametrize(
    ("pattern", "count"), [("acme--plain", 4), ("ACME/*", 6), ("*/none/tosa", 2), ("*/int8-*", 6), ("plain", 4)]
)
def test_only_picks_by_id_name_recipe_or_target(load, pattern, count):
    assert len(model_list.matching(load(LIST).variants, pattern)) == count


def test_only_that_matches_nothing_is_an_error(load):
    with pytest.raises(InputError, match="matches nothing"):
        model_list.matching(load(LIST).variants, "absent")


def test_a_call_takes_the_same_keys():
    variant = entries.variant_for_call("TOSA", "int8-integer", {"tosa": {"extensions": ["EXT-INT16"]}})
    assert variant == Variant.of(target="tosa", quantize="int8-integer", max_loss=0.03, tosa_extensions=("int16",))


@pytest.mark.parametrize(
    ("target", "keys", "message"),
    [
        ("tosa", {"task": "fill-mask"}, "not to a model in memory"),
        ("tosa", {"targets": ["tosa"]}, "one call takes one"),
        ("tosa", {"batch_size": 4}, "can only be 'dynamic'"),
        ("tosa", {"batch_size": "dynamic"}, "only StableHLO"),
        ("tosa", {"evaluation": "texts.txt"}, ".npz"),
        ("tosa", {"max_los": 1}, "Did you mean 'max_loss'"),
        ("onnx", {}, "unknown target"),
    ],
)
def test_a_call_refuses_keys_that_make_no_sense_in_memory(target, keys, message):
    with pytest.raises(InputError, match=message):
        entries.variant_for_call(target, "none", keys)
