import csv
import gzip
import io
import json
import tracemalloc

import numpy as np
import pandas
import pytest
import soundfile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from compiler.common.media import read_audio, read_image, upright_rgb
from compiler.data import media
from compiler.data.records import Record, built_in_records, class_indices, scores
from compiler.data.tables import parquet, read_records
from compiler.data.tables.delimited import read_delimited
from compiler.data.text_files import TextFile
from compiler.errors import InputError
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
        ("a.csv", 'text,label\n"Café, très bon\0\0",1\nIt was dull,0\n'),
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
    assert scores(labelled("0,5", "3", "-1\uff0e\uff12\uff15"), strict=True) == [0.5, 3, -1.25]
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

    records, file = media.media_records(tmp_path, "image", DataFiles())
    assert (len(records), file.rows, file.skipped) == (4, 5, 1)
    for record in records:
        np.testing.assert_array_equal(read_image(record.file), np.stack([grey] * 3, -1), record.where)


def test_media_labels_come_from_folders_or_leading_numbers(tmp_path):
    (tmp_path / "cat").mkdir()
    for name in ("cat/3_a.png", "007_b.png", "12.png"):
        media.synthetic_image(0, (4, 4)).save(tmp_path / name)
    assert [record.label for record in media.media_records(tmp_path, "image", DataFiles())[0]] == ["007", None, "cat"]


def test_stereo_at_another_rate_gives_the_same_wave(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.flac", np.stack([1.5 * tone(44100), 0.5 * tone(44100)], 1), 44100)
    (record,), _ = media.media_records(tmp_path, "audio", DataFiles())
    np.testing.assert_allclose(read_audio(record.file, 16000)[50:-50], tone(16000)[50:-50], atol=2e-3)


GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    "pixels",
    [
        GREY.astype(np.float32) / 255,
        GREY.astype(np.float32),
        GREY.astype(np.float32) * 257,
        GREY.astype(np.uint16),
        (GREY.astype(np.uint16) * 257).astype(">u2"),
        GREY.astype(np.int32),
        GREY.astype(np.int32) * 257,
        (GREY.astype(np.int64) * 0x01010101 // 2).astype(np.int32),
    ],
    ids=lambda pixels: f"{pixels.dtype} to {pixels.max()}",
)
def test_a_deep_tiff_gives_the_picture_of_its_eight_bit_twin(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tiff")
    np.testing.assert_array_equal(np.asarray(read_image(tmp_path / "a.tiff"))[..., 0], GREY)


def test_an_unsigned_32_bit_tiff_is_not_taken_for_signed(tmp_path):
    Image.fromarray((GREY.astype(np.uint32) * 0x01010101).view(np.int32)).save(file := tmp_path / "a.tiff")
    signed = bytes.fromhex("5301 0300 01000000 0200")  # the tag SampleFormat, which Pillow always writes so
    file.write_bytes(file.read_bytes().replace(signed, signed[:-2] + b"\1\0"))
    np.testing.assert_array_equal(np.asarray(read_image(file))[..., 0], GREY)


@pytest.mark.parametrize("pixels", [GREY / 100, GREY - 128.0, GREY * np.nan, GREY.astype(np.int32) * 4000])
def test_a_picture_of_an_unknown_scale_is_refused(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tiff")
    with pytest.raises(InputError, match=r"a\.tiff: .* which value is white is not known"):
        read_image(tmp_path / "a.tiff")


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"1", "La", "I;16N"}))
def test_every_mode_keeps_its_greys(mode):
    grey = Image.fromarray(GREY)
    picture = grey.convert("I") if mode.startswith("I") else grey.convert("RGBA" if mode == "RGBa" else "RGB")
    picture = (grey if mode.startswith("P") else picture).convert(mode)
    np.testing.assert_allclose(np.asarray(upright_rgb(picture), int), np.stack([GREY] * 3, -1), atol=2)


@pytest.mark.parametrize("name", ["jpg", "png", "webp", "gif", "flac", "long.flac"])
def test_a_file_that_is_cut_off_is_left_out_by_name(tmp_path, name):
    kind = "audio" if "flac" in name else "image"
    for file in (tmp_path / f"whole.{name}", tmp_path / f"cut.{name}"):
        if kind == "image":
            media.synthetic_image(0, (64, 64)).save(file)
        else:
            soundfile.write(file, media.synthetic_audio(0, 80_000 if "long" in name else 20_000, 1000), 1000)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    records, read = media.media_records(tmp_path, kind, DataFiles())
    assert [record.file.name for record in records] == [f"whole.{name}"]
    assert read.warnings == [f"left out 1 {kind} files that cannot be read: cut.{name}"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_metadata_table_gives_the_labels_of_the_files_beside_it(tmp_path, suffix):
    (tmp_path / "train/part").mkdir(parents=True)
    for name in ("part/a.png", "b.png"):
        media.synthetic_image(0, (4, 4)).save(tmp_path / "train" / name)
    table, file = pandas.DataFrame({"file_name": ["part/a.png", "b.png"], "label": [1, 0]}), tmp_path / "train/metadata"
    options = {"orient": "records", "lines": True} if suffix == "jsonl" else {}
    getattr(table, f"to_{suffix.removesuffix('l')}")(file.with_suffix(f".{suffix}"), **options)
    assert not parquet.holds_files(tmp_path)
    records, read = media.media_records(tmp_path, "image", DataFiles())
    assert ({record.file.name: record.label for record in records}, read.warnings) == ({"a.png": "1", "b.png": "0"}, [])


def test_a_broken_metadata_table_costs_only_its_labels_and_shows_no_folder(tmp_path):
    media.synthetic_image(0, (4, 4)).save(tmp_path / "7_a.png")
    (tmp_path / "metadata.jsonl").write_text("{")
    (record,), read = media.media_records(tmp_path, "image", DataFiles())
    assert record.label == "7"
    assert "metadata.jsonl, line 1" in read.warnings[0] and str(tmp_path) not in read.warnings[0]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.txt", "", ""),
        ("a.csv", "text\n", ""),
        ("a.json", '[{"text": "', '"}]'),
        ("a.jsonl", '{"rows": [', "1]}"),
    ],
)
def test_one_endless_text_is_refused_at_the_limit_in_little_memory(tmp_path, monkeypatch, name, before, after):
    for module in ("text_files", "tables.json_rows"):
        monkeypatch.setattr(f"compiler.data.{module}.LONGEST_TEXT", 1 << 20)
    (tmp_path / name).write_text(before + ("1" * 999 + ",") * 32_000 + after)
    tracemalloc.start()
    with pytest.raises(InputError, match=r"line [12]: .* over the limit of 1 MiB"):
        read_records(tmp_path / name, DataFiles(encoding="utf-8"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("text", ["text", "remark"])
def test_of_a_wide_table_only_the_columns_that_could_matter_are_held(tmp_path, name, text):
    numbers = {f"c{number}": [1e-9, 2] for number in range(300)}
    table = pandas.DataFrame({**numbers, text: [row[0] for row in ROWS], "label": [1, 0]})
    getattr(table, f"to_{name[2:]}")(tmp_path / name, index=False)
    assert read(tmp_path, name, (tmp_path / name).read_bytes()) == ROWS
    held = (
        read_delimited(TextFile.at(tmp_path / name), {}, 9) if "csv" in name else parquet.read_parquet(tmp_path, {}, 9)
    )
    assert list(held.rows[0].cells) == [text, "label"]


def test_an_error_lists_few_columns_and_repeats_no_text(tmp_path):
    with pytest.raises(InputError, match=r"It has: c0, .* and 288 more$"):
        read(tmp_path, "a.jsonl", json.dumps({f"c{number}": "x" for number in range(300)}), text="body")
    with pytest.raises(InputError, match="line 1: the label is unknown"):
        class_indices(labelled("Ann has the flu"), {0: "no", 1: "yes"}, strict=True)
    with pytest.raises(InputError, match="the label must be a number"):
        scores(labelled("ann@example.org"), strict=True)
