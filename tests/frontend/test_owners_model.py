"""What is converted is the model as transformers loads it, whatever the loader and its trial calls do."""

import pytest
import torch
import transformers

from compiler.conversion import capture_program
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.checkpoints.restoring import restore_after_each_call
from compiler.graph import interpreter
from compiler.loading import load_subject
from compiler.spec.variant import Variant
from tests import tiny
from tests.frontend.checkpoints import assert_computes, edit_json, load

DOUBLING = """
import transformers

class BertModel(transformers.BertModel):
    def forward(self, input_ids, attention_mask, **kwargs):
        return {"doubled": 2 * super().forward(input_ids, attention_mask).last_hidden_state}
"""


def test_a_short_text_does_not_switch_big_bird_to_full_attention(tmp_path):
    sizes = {"block_size": 2, "num_random_blocks": 1, "sep_token_id": 3}
    tiny.saved(tmp_path, tiny.build("AutoModel", "big_bird", tiny.TEXT, **sizes))
    programs = load_subject(tmp_path, Variant.of(sequence_length=(8, 32))).programs
    for program in [*programs, *programs]:
        fresh = transformers.AutoModel.from_pretrained(tmp_path)
        expected = fresh(**dict(zip(program.input_names, program.example, strict=True))).last_hidden_state
        torch.testing.assert_close(tiny.run(program, program.example)["last_hidden_state"], expected)


def test_a_failed_call_is_undone_and_weights_that_are_prepared_once_stay_prepared():
    class Net(torch.nn.Linear):
        is_halved = False

        def forward(self, x):
            if not self.is_halved:
                self.weight.div_(2)
                self.is_halved = True
            self.lengths.append(len(x))
            return super().forward(x)

    net, x = Net(2, 2).requires_grad_(False), torch.ones(1, 2)
    net.lengths = []
    restore_after_each_call(net)
    first = net(x)
    with pytest.raises(RuntimeError):
        net(torch.ones(3, 3))
    assert torch.equal(net(x), first) and net.lengths == [1]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("own_pad", [None, 7])
def test_a_reward_model_scores_each_row_as_it_does_alone(tmp_path, model_type, own_pad):
    model = tiny.build("AutoModelForSequenceClassification", model_type, tiny.DECODER, pad_token_id=own_pad)
    program = load(tiny.saved(tmp_path, model, tiny.tokenizer(causal=True)), 6, batch_size=(3,)).calibration_program
    rows = [[9, 8, 11, 12, 13, 3], [9, 8, 3], [10, 12, 7]]  # 3 is the end token, with which the tokenizer pads
    ids = torch.tensor([row + [3] * (6 - len(row)) for row in rows])
    mask = (torch.arange(6) < torch.tensor([[len(row)] for row in rows])).long()
    expected = torch.cat([model(torch.tensor([row])).logits for row in rows])
    torch.testing.assert_close(interpreter.run(capture_program(program), (ids, mask))["logits"], expected)
    assert program.module.model.config.pad_token_id == own_pad


def test_a_head_that_no_task_has_is_kept_or_refused(tmp_path):
    model = tiny.build("AutoModelForNextSentencePrediction", "bert", tiny.TEXT)
    assert_computes(tiny.saved(tmp_path, model), model)
    tiny.saved(tmp_path, tiny.build("AutoModelForMultipleChoice", "bert", tiny.TEXT))
    with pytest.raises(UnsupportedError, match=r"BertForMultipleChoice does not run.*`task`"):
        load(tmp_path)
    for architectures in (["MyRanker"], None):
        edit_json(tmp_path / "config.json", architectures=architectures)
        with pytest.raises(InputError, match=r"become a BertModel, without tensors such as classifier\.bias"):
            load(tmp_path)
    assert not load(tmp_path, task="feature-extraction").warnings


def test_own_code_is_run_or_refused_even_under_a_name_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny.saved(tmp_path / "model", tiny.build("AutoModel", "bert", tiny.TEXT), tiny.tokenizer())
    (folder / "modeling_bert.py").write_text(DOUBLING)
    edit_json(folder / "config.json", auto_map={"AutoModel": "modeling_bert.BertModel"})
    with pytest.raises(InputError, match=r"modeling_bert\.BertModel.*trust_remote_code: true.*auto_map: null"):
        load(folder)
    own, stock = (
        load(folder, trust_remote_code=True).calibration_program,
        load(folder, config={"auto_map": None}).calibration_program,
    )
    expected = 2 * tiny.run(stock, stock.example)["last_hidden_state"]
    torch.testing.assert_close(tiny.run(own, own.example)["doubled"], expected)

    adopted = {"AutoConfig": "configuration_bert.BertConfig", "AutoModel": "modeling_bert.BertModel"}
    edit_json(folder / "config.json", auto_map=adopted)
    assert "which transformers has too" in load(folder).warnings[0]
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.OwnTokenizer", None]})
    with pytest.raises(InputError, match=r"words\.OwnTokenizer"):
        load(folder)


def test_the_plain_attention_that_a_checkpoint_asks_for_stays(tmp_path):
    tiny.saved(tmp_path, tiny.build("AutoModelForCausalLM", "gemma2", tiny.DECODER, attn_logit_softcapping=0.01))
    edit_json(tmp_path / "config.json", attn_implementation="eager")
    assert_computes(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
