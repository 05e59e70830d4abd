import csv
import gzip
import io
import json

import numpy as np
import pytest
import soundfile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from compiler.data import media
from compiler.data.records import Record, built_in_records, class_indices, scores
from compiler.data.tables import read_records
from compiler.errors import InputError
from compiler.runtime.media import read_audio, read_image
from compiler.spec.variant import DataFiles

TABLE = 'text,label\n"Café, très bon",1\nIt was dull,0\n'
ROWS = [("Café, très bon", None, "1"), ("It was dull", None, "0")]


def read(folder, name, content, **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    records, _ = read_records(folder / name, DataFiles(columns=columns))
    return [(record.text, record.text_pair, record.label) for record in records]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    assert read(tmp_path, "a.csv", TABLE.replace("\n", line_end).encode(encoding)) == ROWS


CODE_PAGES = {
    "cp1250": "Dziękuję, to był świetny film, chociaż trochę za długi.",
    "windows-1250": "Děkuji, byl to výborný film, i když trochu příliš dlouhý a místy těžký.",
    "cp1254": "Çok güzel bir filmdi, teşekkürler. Işıklar ve müzik de harikaydı.",  # noqa: RUF001
    "cp1251": "Спасибо, это был отличный фильм, хотя и немного длинный.",
}


@pytest.mark.parametrize(("encoding", "line"), CODE_PAGES.items())
def test_a_code_page_is_guessed_with_a_warning_or_given(tmp_path, encoding, line):
    (tmp_path / "a.txt").write_bytes(f"{line}\n".encode(encoding) * 8)
    records, file = read_records(tmp_path / "a.txt", DataFiles())
    assert records[0].text == line
    assert encoding[-4:] in file.warnings[0] and "`encoding`" in file.warnings[0]
    records, file = read_records(tmp_path / "a.txt", DataFiles(encoding="latin-1"))
    assert (records[0].text, file.warnings) == (line.encode(encoding).decode("latin-1"), [])


def test_one_control_character_is_text_and_an_archive_is_not(tmp_path):
    assert read(tmp_path, "a.txt", "a\x01b\nc\n\x1a") == [("a\x01b", None, None), ("c", None, None)]
    with pytest.raises(InputError, match="line 1: this is not utf-8 text"):
        read(tmp_path, "a.txt", gzip.compress(bytes(range(256)) * 9, mtime=0))
    (tmp_path / "a.txt").write_bytes(b"a\n\xff")
    with pytest.raises(InputError, match="line 2: this is not utf-8 text"):
        read_records(tmp_path / "a.txt", DataFiles(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", "Text;LABEL\nCafé, très bon;1\n;\n\nIt was dull;0"),
        ("a.csv", "sep=|\ntext|label\nCafé, très bon|1\nIt was dull|0\n"),
        ("a.csv", 'Reviews, May\n,,\nid,"sentence", label,\n7,"Café, très bon","1",\n8, It was dull ,0,\n'),
        ("a.csv", 'opinion,label\n"Café, très bon",1\nopinion,label\nIt was dull,0\n'),
        ("a.tsv", "label\ttext\n1\tCafé, très bon\n0\tIt was dull\n"),
        ("a.jsonl", '{"Text": "Café, très bon", "label": 1}\n\n{"label": "0", "text": "It was dull", "tags": []}'),
        ("a.json", '[{"text": "Café, très bon", "label": 1},\n {"text": "It was dull", "label": 0}]'),
    ],
)
def test_layouts(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_quotes_and_commas_are_text_where_nothing_needs_quoting(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\tlabel\n"So" bad\t0\n') == [('"So" bad', None, "0")]
    texts = ['"never closed', "between", 'he is 6 feet 2"']
    table = "text\tid\n" + "".join(f"{text}\tx\n" for text in texts)
    assert read(tmp_path, "a.tsv", table) == [(text, None, None) for text in texts]
    assert read(tmp_path, "a.csv", "text\nOne, two\n") == [("One, two", None, None)]


def test_pairs_by_their_usual_names_or_by_columns(tmp_path):
    assert read(tmp_path, "a.csv", "hypothesis,premise,label\nb,a,yes\n") == [("a", "b", "yes")]
    assert read(tmp_path, "a.csv", "P,Q,Y\na,b,1\n", text="q", text_pair="P", label="Y") == [("b", "a", "1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title,body,label\na,b,1\n", r"several text columns \(title, body\)"),
        ("a.csv", "text,Text\na,b\n", "two columns are named"),
        ("a.csv", "text,label\nfine,1\none, two,1\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "Close the quote"),
        ("a.csv", "good film,1\nbad film,0\n", "no header"),
        ("a.csv", "good film,1\nreview,0\nbad film,0\n", "no header"),
        ("a.csv", "class,1\nbad film,0\n", "no header"),
        ("a.csv", "review,good\nsome film,bad\nanother,good\n", "no header"),
        ("a.csv", "a good film\nreview\na bad film\n", "no header"),
        ("a.csv", "thought,source\nThe film was long and dull,a b\nI liked every minute,c d\n", "several text"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n6 feet 2",1\n', "line 2: a quote joins 3 lines"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: there is no text under 'text', and the row has body"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "line 2: there is no text"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1: each message"),
        ("a.json", '[{"text": "a"}, {"text": "b"}', "never closed"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "line 1: the role 'usr' is unknown"),
        ("a.parquet", "text", "not valid Parquet"),
        ("a.csv", "text,label\n,1\n", "line 2: there is no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "a", "text": "b"}', "line 2.*appears twice"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.txt", "\n \n", "holds no text"),
        ("a.xlsx", "", "needs a .txt"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_or_broken_is_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    texts=st.lists(st.text('ab é猫,;|\t"\n', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_a_table_and_json_lines(tmp_path_factory, texts, separator, encoding):
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text in texts))  # those look like rows
    folder, table = tmp_path_factory.getbasetemp(), io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("text", "label"), *((text, 1) for text in texts)])
    lines = "\n".join(json.dumps({"text": text, "label": 1}, ensure_ascii=False) for text in texts)
    for name, content in (("any.csv", table.getvalue()), ("any.jsonl", lines)):
        assert read(folder, name, content.encode(encoding)) == [(text, None, "1") for text in texts]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([b"text", b"label", *(bytes([c]) for c in b',;\t"\n{}[]: 1\xe9\x00')])).map(b"".join))
def test_any_bytes_give_records_or_a_message(tmp_path_factory, content):
    for name in ("fuzz.csv", "fuzz.jsonl"):
        try:
            assert all(text for text, _, _ in read(tmp_path_factory.getbasetemp(), name, content))
        except InputError as error:
            assert name in str(error)


def labelled(*labels):
    return [Record("a", label=label, where=f"line {line}") for line, label in enumerate(labels, 1)]


def test_a_label_is_an_index_or_a_name():
    names = {0: "NEGATIVE", 1: "tench, Tinca tinca"}
    assert class_indices(labelled("negative", "1.0", "'0", "Tinca_tinca"), names, strict=True) == [0, 1, 0, 1]
    assert class_indices(labelled("-1", None), names, strict=True) is None
    assert scores(labelled("0,5", "3", "-1.25"), strict=True) == [0.5, 3, -1.25]
    with pytest.raises(InputError, match="line 2: the label '2' is unknown"):
        class_indices(labelled("0", "2"), names, strict=True)
    with pytest.raises(InputError, match="could be indices or"):
        class_indices(labelled("1", "0"), {0: "1", 1: "0"}, strict=True)


@pytest.mark.parametrize("pairs", [False, True])
def test_built_in_calibration_and_evaluation_share_no_text(pairs):
    calibration, evaluation = built_in_records(pairs)
    seen = " ".join(f"{record.text} {record.text_pair}" for record in calibration)
    assert (len(calibration), len(evaluation)) == (48, 64)
    assert not any((record.text_pair or record.text) in seen for record in evaluation)


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (6, 9), np.uint8)
    grey[0, 0] = 255
    picture = Image.fromarray(grey)
    picture.save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    clear = picture.convert("RGBA")
    clear.putpixel((0, 0), (0, 0, 0, 0))
    clear.save(tmp_path / "clear.PNG")
    turn = Image.Exif()
    turn[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=turn)
    for stray in ("Thumbs.db", "._grey.png", "notes.txt", "empty.jpg"):
        (tmp_path / stray).write_bytes(b"x")

    records, file = media.media_records(tmp_path, "image")
    assert (len(records), file.rows, file.skipped) == (4, 5, 1)
    for record in records:
        np.testing.assert_array_equal(read_image(record.file), np.stack([grey] * 3, -1), record.where)


def test_media_labels_come_from_folders_or_leading_numbers(tmp_path):
    (tmp_path / "cat").mkdir()
    for name in ("cat/3_a.png", "007_b.png", "12.png"):
        media.synthetic_image(0, (4, 4)).save(tmp_path / name)
    assert [record.label for record in media.media_records(tmp_path, "image")[0]] == ["007", None, "cat"]


def test_stereo_at_another_rate_gives_the_same_wave(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.flac", np.stack([1.5 * tone(44100), 0.5 * tone(44100)], 1), 44100)
    (record,), _ = media.media_records(tmp_path, "audio")
    np.testing.assert_allclose(read_audio(record.file, 16000)[50:-50], tone(16000)[50:-50], atol=2e-3)
