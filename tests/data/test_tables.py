import io
import json
import os
import resource

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers

from compiler.data import media
from compiler.data.records import class_indices
from compiler.data.tables import read_records, rows
from compiler.errors import InputError
from compiler.spec.variant import DataFiles, Variant
from tests import tiny
from tests.subjects import subject_from_transformers

ASKED, REPLY = "the old river", "a small town"
CHAT = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": REPLY}]
TEMPLATE = "[CLS]{% for m in messages %} [MASK] {{ m.content }} [SEP]{% endfor %}"


def jsonl(folder, *items):
    (folder / "a.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    return folder / "a.jsonl"


def test_a_source_beside_a_longer_named_text_is_not_the_text(tmp_path):
    (tmp_path / "a.csv").write_text(
        "review,source\nA film to see again and again,The Times\nDull from end to end,A blog"
    )
    assert read_records(tmp_path / "a.csv", DataFiles())[1].columns == {"text": "review"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("tweet,source,label\n,The Times,1\n,A blog,0", "no text column"),
        ("source,label\n" + "Twitter for iPhone,1\n" * 4, "no text column"),
        ("text,label\nA fine film,1\nA great one,1\nTotal:,2", "line 4: .* a spreadsheet's total"),
    ],
)
def test_what_only_stands_in_for_a_text_is_refused(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_records(tmp_path / "a.csv", DataFiles())


def test_a_column_of_categories_is_not_the_text(tmp_path):
    lines = [f"Saw film {n} today,Twitter for {'iPhone' if n % 2 else 'Android'},{n % 2}" for n in range(8)]
    (tmp_path / "a.csv").write_text("\n".join(["tweet,source,label", *lines]))
    records, file = read_records(tmp_path / "a.csv", DataFiles())
    assert (records[3].text, file.columns) == ("Saw film 3 today", {"text": "tweet", "label": "label"})


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "source": "sharegpt"},
        {"prompt": ASKED, "messages": CHAT},
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": REPLY}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ASKED}]}, CHAT[1]]},
        {"chosen": CHAT, "rejected": CHAT[:1]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"instruction": ASKED, "input": "", "output": REPLY},
        {"prompt": ASKED, "completion": REPLY},
        CHAT,
    ],
    ids=lambda row: "+".join(map(str, row))[:30],
)
def test_each_form_of_chat_gives_its_messages(tmp_path, row):
    records, _ = read_records(jsonl(tmp_path, row, row), DataFiles())
    assert [list(record.messages) for record in records] == [CHAT, CHAT]


def test_an_instruction_keeps_its_input_and_rows_without_one_stay(tmp_path):
    file = jsonl(tmp_path, {"instruction": "Add", "input": "1 2", "output": 3}, {"instruction": "Hi", "output": "Ho"})
    said = [[message["content"] for message in record.messages] for record in read_records(file, DataFiles())[0]]
    assert said == [["Add\n\n1 2", "3"], ["Hi", "Ho"]]


def data_of(file, template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    variant = Variant.of(sequence_length=(16,), calibration=file)
    return tokenizer, subject_from_transformers(
        tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER), tokenizer, variant
    ).data()


def test_a_chat_gets_the_tokens_of_its_template(tmp_path, caplog):
    caplog.set_level("INFO", "compiler")
    tokenizer, data = data_of(jsonl(tmp_path, {"messages": CHAT}), TEMPLATE)
    (batch,) = data.calibration
    assert batch.inputs[0][batch.masks[0]].tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert [(file.file, file.columns, file.used) for file in data.files] == [("a.jsonl", {"text": "messages"}, 1)]
    assert "a.jsonl" in caplog.text and ASKED not in caplog.text


def test_a_missing_or_refusing_template_is_told(tmp_path):
    file = jsonl(tmp_path, {"messages": CHAT})
    assert "no chat template" in data_of(file, None)[1].files[0].warnings[0]
    with pytest.raises(InputError, match=r"line 1: the model's chat template refuses it \(no turns\)"):
        data_of(file, "{{ raise_exception('no turns') }}")
    with pytest.raises(InputError, match=r"refuses it \(not \.\.\.\)"):
        data_of(file, "{{ raise_exception('not ' + messages[0].content) }}")


def test_empty_rows_are_counted(tmp_path):
    records, file = read_records(jsonl(tmp_path, {"text": "a"}, {"text": " ", "id": 4}, {"text": "b"}), DataFiles())
    assert (len(records), file.rows, file.skipped) == (2, 3, 1)
    assert "line 2" in file.warnings[0]


def save_parquet(file, columns, features=None, **settings):
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), file, **settings)


def test_parquet_shards_give_texts_and_the_classes_that_their_names_mean(tmp_path):
    for shard in range(2):
        columns = {"sentence": [f"good {shard}", f"bad {shard}"], "label": [0, 1], "idx": [7, 8]}
        save_parquet(tmp_path / f"train-{shard}.parquet", columns, {"label": {"names": ["positive", "negative"]}})
    records, _ = read_records(tmp_path, DataFiles())
    assert [record.text for record in records] == ["good 0", "bad 0", "good 1", "bad 1"]
    assert class_indices(records, {0: "NEGATIVE", 1: "POSITIVE"}, strict=True) == [1, 0, 1, 0]
    assert class_indices(records, {0: "LABEL_0", 1: "LABEL_1"}, strict=True) == [0, 1, 0, 1]


def test_more_shards_than_may_be_open_at_once_are_read(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(map(int, os.listdir("/dev/fd"))) + 20
    for shard in range(limit):
        save_parquet(tmp_path / f"train-{shard:05}.parquet", {"text": [f"row {shard}"]})
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    try:
        records, _ = read_records(tmp_path, DataFiles())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert [record.text for record in records] == [f"row {shard}" for shard in range(limit)]


def test_parquet_pictures_reach_an_image_model(tmp_path):
    picture, png = media.synthetic_image(0, (20, 20)), io.BytesIO()
    picture.save(png, "png")
    save_parquet(
        tmp_path / "a.parquet",
        {
            "img": [{"bytes": content, "path": None} for content in (png.getvalue(), png.getvalue()[:99])],
            "label": [1, 0],
        },
    )
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**tiny.VIT)).eval()
    variant = Variant.of(evaluation=tmp_path / "a.parquet")
    (batch,) = subject_from_transformers(model, tiny.image_processor(), variant).data().evaluation
    np.testing.assert_array_equal(batch.inputs[0], tiny.image_processor()(picture, return_tensors="pt").pixel_values)
    assert batch.labels.tolist() == [1]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json", "a.parquet"])
def test_a_long_file_is_sampled_evenly(tmp_path, monkeypatch, name):
    monkeypatch.setattr("compiler.data.tables.MAX_ROWS", 16)
    monkeypatch.setattr("compiler.data.tables.json_rows._WINDOW", 50)
    texts = [f"row {number}" for number in range(1000)]
    objects = [json.dumps({"text": text}, indent=1) for text in texts]
    if name == "a.parquet":
        save_parquet(tmp_path / name, {"text": texts}, row_group_size=300)
    else:
        lines = {"a.txt": texts, "a.csv": ["text", *texts], "a.jsonl": objects, "a.json": ["[", ",".join(objects), "]"]}
        (tmp_path / name).write_text("\n".join(lines[name]))
    records, file = read_records(tmp_path / name, DataFiles())
    numbers = [texts.index(record.text) for record in records]
    assert (file.rows, len(numbers), numbers[0], len(set(np.diff(numbers)))) == (1000, 16, 0, 1)
    assert numbers[-1] > 900


def test_reading_stops_at_the_limit_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 100)
    (tmp_path / "a.txt").write_text("nine char\n" * 1000)
    records, file = read_records(tmp_path / "a.txt", DataFiles())
    assert len(records) == file.rows == 11
    assert "only the first" in file.warnings[0]
