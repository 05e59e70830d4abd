"""A serving machine has only the packages of requirements/."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import tiny
from tests.runtime.bundles import bundle_of

ROOT = Path(__file__).parents[2]
CONVERSATION = [{"role": "user", "content": "What is a river?"}]
slow = pytest.mark.slow


def listed(name):
    lines = [line for line in (ROOT / "requirements" / name).read_text().splitlines() if not line.startswith("#")]
    return [each for line in lines for each in (listed(line[3:]) if line.startswith("-r ") else [line])]


def with_dependencies(requirements, found):
    for requirement in map(Requirement, requirements):
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found.add(name)
            with_dependencies(metadata.requires(name) or [], found)
    return found


def output_with_only(requirements, bundle, expression):
    """In a process in which the modules of every other package cannot be imported."""
    present = with_dependencies(listed(requirements), {"hf2mlir"})
    owners = metadata.packages_distributions()
    absent = [module for module in owners if not present & set(map(canonicalize_name, owners[module]))]
    assert {"torch", "transformers", "torch_mlir", "luigi", "sympy" if "iree" not in requirements else "PIL"} <= {
        *absent
    }
    script = f"""
import sys
sys.modules.update(dict.fromkeys(set({absent!r}) - set(sys.stdlib_module_names)))
import compiler
bundle = compiler.load_bundle({str(bundle.path)!r})
print(repr({expression}))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_the_versions_are_those_of_the_full_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    served = {line for file in (ROOT / "requirements").iterdir() for line in listed(file.name)}
    assert served <= {*project["dependencies"], *project["optional-dependencies"]["iree"]}


@pytest.mark.parametrize(
    ("target", "requirements"),
    [
        ("stablehlo", "stablehlo.txt"),
        pytest.param("tosa", "tosa.txt", marks=slow),
        pytest.param("linalg", "iree.txt", marks=slow),
    ],
)
def test_a_conversation_is_answered(tmp_path, target, requirements):
    model, tokenizer = (
        tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER, num_hidden_layers=1),
        tiny.tokenizer(True),
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %} it is"
    bundle = bundle_of(model, tokenizer, tmp_path, target=target, kv_cache=12, sequence_length=(4,), weights="external")
    assert (answer := bundle.generate(CONVERSATION, max_new_tokens=4))
    assert output_with_only(requirements, bundle, f"bundle.generate({CONVERSATION}, max_new_tokens=4)") == repr(answer)


@slow
@pytest.mark.parametrize(
    "keys",
    [{"batch_size": "dynamic"}, {"batch_size": (1, 2)}, {"quantize": "int8-weight", "quantized_types": True}],
    ids=str,
)
def test_symbolic_sizes_buckets_and_quantized_types_need_no_more(tmp_path, keys):
    model = tiny.build("AutoModel", "bert", tiny.TEXT)
    bundle = bundle_of(model, tiny.tokenizer(), tmp_path, target="stablehlo", sequence_length=(4,), **keys)
    inputs = {"input_ids": [[2, 9, 8, 3]], "attention_mask": [[1] * 4], "token_type_ids": [[0] * 4]}
    expected = bundle.run(**inputs)["pooler_output"].tolist()
    assert output_with_only("stablehlo.txt", bundle, f"bundle.run(**{inputs})['pooler_output'].tolist()") == repr(
        expected
    )
