"""The prompt of a conversation, against transformers' `apply_chat_template`."""

from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from compiler.errors import InputError
from compiler.runtime.chat import checked_messages
from compiler.runtime.prompts import Prompts
from compiler.spec.model_facts import ModelFacts
from tests import tiny

# It shows every key of every message, in either spelling of a content.
WHOLE = (
    "{{ eos_token }}{{ documents | tojson }}{{ style }}{% for m in messages %}{{ m | tojson(indent=1) }}"
    "{% if m.content is string %}{{ m.content.split('</think>')[-1] }}{% endif %}{% endfor %}"
    "{{ 'and' if add_generation_prompt }}"
)
TEMPLATES = {"default": WHOLE, "tool_use": "{{ tools | tojson }}" + WHOLE, "brief": "{{ messages[-1].role }}"}


class Role(StrEnum):
    USER = "user"


@dataclass
class Turn:
    role: str
    content: str
    name: str | None = None


def weather(city: str):
    """Tell the weather.

    Args:
        city: Where
    """


MESSAGES = [
    {"role": "system", "content": "Be <brief> & kïnd. "},
    {"role": Role.USER, "content": ""},
    {"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}], "name": "me"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": {"n": np.int64(1)}}}],
    },
    {"role": "assistant", "content": "<think>hm</think>yes", "reasoning": "so", "tool_calls": None},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}], "thinking": "so"},
    {"role": "tool", "content": {"degrees": 21.5, "dry": True}},
    {"role": "tool", "content": [1, 2]},
    Turn("user", "the river"),
]
VARIABLES = {"tools": [[], [{"name": "f"}]], "documents": [[{"text": "a"}]], "style": ["b"], "chat_template": ["brief"]}


def prompts_of(folder, template, **settings):
    original = tiny.tokenizer(causal=True)
    original.chat_template = template
    vars(original).update(settings)
    spec = SimpleNamespace(model=ModelFacts())
    return original, Prompts(
        SimpleNamespace(path=tiny.saved(folder, original), spec=spec, reading_settings=nullcontext)
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return prompts_of(tmp_path_factory.mktemp("whole"), TEMPLATES)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.sampled_from(MESSAGES), min_size=1, max_size=4),
    st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in VARIABLES.items()}),
)
def test_the_prompt_is_that_of_transformers(whole, chat, variables):
    original, prompts = whole
    expected = original.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **variables)
    assert prompts.tokenizer.render(checked_messages(chat), variables) == expected
    assert prompts.read(chat, variables).ids == original(expected).input_ids


@pytest.mark.parametrize(
    ("stated", "variables"),
    [({}, {"tools": [weather]}), ({}, {"continue_final_message": True}), ({"sanitize_control_tokens": True}, {})],
)
def test_what_only_transformers_has_is_left_to_it(tmp_path, stated, variables):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }} [SEP]{% endfor %}"
    original, prompts = prompts_of(tmp_path, template, **stated)
    chat = [{"role": "user", "content": "the [SEP] river"}]
    assert prompts.read(chat, variables).ids == original.apply_chat_template(chat, **variables)["input_ids"]


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
)
def test_a_template_gets_a_content_in_the_spelling_that_it_reads(tmp_path, body):
    _, prompts = prompts_of(tmp_path, "{% for m in messages %}" + body + "{% endfor %}")
    for content in ("the river", [{"type": "text", "text": "the "}, {"type": "text", "text": "river"}]):
        assert prompts.tokenizer.render([{"role": "user", "content": content}], {}) == "the river"


def test_a_template_cannot_reach_an_object(tmp_path):
    _, prompts = prompts_of(tmp_path, "{{ messages[0].content[0].image.save(place) }}")
    chat = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (1, 1))}]}]
    with pytest.raises(InputError, match="refuses this conversation"):
        prompts.tokenizer.render(chat, {"place": str(tmp_path / "written.png")})
    assert not (tmp_path / "written.png").exists()


def test_a_jinja_without_its_sandbox_fixes_is_refused(tmp_path, monkeypatch):
    _, prompts = prompts_of(tmp_path, "a template that no other test has compiled")
    monkeypatch.setattr(jinja2, "__version__", "3.1.5")
    with pytest.raises(InputError, match=r"jinja2>=3\.1\.6"):
        prompts.read([{"role": "user", "content": "a"}], {})
