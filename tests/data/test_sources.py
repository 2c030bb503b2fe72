import gzip
import json
import tracemalloc
from itertools import islice

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hotcold.data.sources import check_source, read_source
from hotcold.runtime.system.errors import HotcoldError

TEXTS = ["Déjà vu, said the café\u2019s owner; twice.", 'A "quoted" word\non two lines.']
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief"}
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]


@pytest.fixture(autouse=True)
def save(tmp_path, monkeypatch):
    """Writes a file into an empty working folder, from which the hub is out of reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: pytest.fail("asked the hub"))

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return save


def read(source):
    return list(read_source(source))


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def refusal(call, source):
    with pytest.raises(HotcoldError) as caught:
        call(source)
    message = str(caught.value)
    assert source in message and "; " in message and "\n" not in message
    return message


@pytest.mark.parametrize(("unit", "end"), [("A line.\n", "\n"), ("words ", " "), ("字", "字")])
def test_passages_join_back_into_the_text(save, unit, end):
    passages = read(save("book.txt", unit.replace("\n", "\r\n") * 9000))
    assert "".join(passages) == unit * 9000
    assert all(2000 <= len(passage) <= 4000 and passage[-1] == end for passage in passages[:-1])


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [("a.txt", "", "word "), ("a.json", "[", '{"text": "a"},'), ("a.csv", "text\n", "word\n")],
)
def test_large_files_are_streamed(save, name, start, unit):
    save(name, start + unit * 2_000_000)
    tracemalloc.start()
    count = len(list(islice(read_source(name), 100)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 100 and peak < 3_000_000


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("kind", "content", "expected"),
    [
        ("TXT", TEXTS[0] + "\n", [TEXTS[0] + "\n"]),
        ("JSON", json.dumps(TEXTS, ensure_ascii=False, indent=1), TEXTS),
        ("CSV", f"id;Text\n1;{QUOTED[0]}\n2;{QUOTED[1]}\n", TEXTS),
    ],
)
def test_files_as_windows_saves_them(save, kind, content, expected, encoding, pack):
    name = f"Mes données [1].{kind}" + ("" if pack is bytes else ".GZ")
    assert read(save(name, pack(content.replace("\n", "\r\n").encode(encoding)))) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"title": "A much longer title", " Body ": "b"}, "b"),
        ({"id": 1, "sentence": "only"}, "only"),
        ({"lang": "en", "review": "clearly the longest"}, "clearly the longest"),
        ({"text": "half \ud83d"}, "half ?"),
        ({"data": [{"text": "wrapped"}]}, "wrapped"),
        (CHAT, CHAT),
        ({"messages": json.dumps(CHAT)}, CHAT),
        ({"messages": [CHAT[0], {"role": "tool", "content": "42"}, CHAT[1]]}, CHAT),
        ({"messages": [{"role": "user", "content": [{"image": "x"}, {"text": "Hi"}]}]}, CHAT[:1]),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                ]
            },
            CHAT,
        ),
        ({"instruction": "Hi", "input": "", "output": "Hello", "text": "### Hi"}, CHAT),
        (
            {"instruction": "Greet", "input": "Ann", "output": "Hello"},
            [{"role": "user", "content": "Greet\n\nAnn"}, CHAT[1]],
        ),
        ({"input": "Hi", "output": "Hello"}, CHAT),
        ({"context": "Hi", "response": "Hello"}, CHAT),
        ({"system": "Be brief", "Prompt": "Hi", "Response": "Hello"}, [SYSTEM, *CHAT]),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        ({"prompt": "Hi", "chosen": CHAT}, CHAT),
    ],
)
def test_record_layouts(save, record, expected):
    assert read(save("a.jsonl", jsonl(record))) == [expected]


def test_jsonl_mixes_text_and_chat_and_skips_blanks(save):
    blanks = jsonl({"text": None, "id": "not the text"}, {"text": " "}, {}, None) * 50 + "\n"
    assert read(save("a.jsonl", blanks + jsonl({"text": "a"}, {"messages": CHAT}))) == ["a", CHAT]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("dump", [json.dumps, lambda rows: jsonl(*rows)])
def test_json_records_span_read_chunks(save, name, dump):
    texts = [f"é{number}" * number for number in range(1, 300)] + ["long " * 50_000]
    assert read(save(name, dump([{"text": text} for text in texts]))) == texts


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("column", ["Text", "review"])
@pytest.mark.parametrize("title", ["", "My export\n\n", "My export~~\n~~\n"])
def test_csv_separator_and_header_are_found(save, separator, column, title):
    table = f"{title}id~{column}~score\n1~{QUOTED[0]}~0.5\n~~\n\n2~{QUOTED[1]}~1\n3~~2\n"
    assert read(save("a.csv", table.replace("~", separator))) == TEXTS


def test_csv_with_spaces_after_its_separators(save):
    assert read(save("a.csv", "id, text, source\n1, One two, web\n")) == ["One two"]


def test_a_guessed_column_is_announced(save, capsys):
    assert read(save("a.csv", "id,Story\n1,Once upon a time\n")) == ["Once upon a time"]
    assert "'story'" in capsys.readouterr().err


def test_csv_with_one_column_or_no_header(save):
    assert read(save("a.csv", "text\nOne, two\nNone\n")) == ["One, two", "None"]
    long = "A sentence much too long to be a column's name"
    assert read(save("b.csv", f"1,{long}\n2,Next\n")) == [long, "Next"]


def test_csv_with_misleading_cells(save):
    labelled = "review,kind\nThe first of two long reviews,note\nAnd then the second one,article\n"
    assert read(save("a.csv", labelled))[1] == "And then the second one"
    assert read(save("b.csv", 'id, text\n1, "One, two"\n2, NUL\0\n')) == ["One, two", "NUL\0"]


def test_parquet(save):
    table = parquet(text=["a", None, None], messages=[None, None, CHAT])
    assert read(save("é [1]/part [2].PARQUET", table)) == ["a", CHAT]


def test_folder_is_read_in_order_without_what_holds_no_text(save):
    for name, content in {
        "z.md": "last",
        "b/rows.jsonl": jsonl({"text": "second"}),
        "README": "first",
        ".git/config": "hidden",
        "__init__.py": "",
        "paper.pdf": "%PDF-1.7",
        "program": b"\x7fELF\0\0\0\0",
        "scores.csv": "a,b\n1,2\n3,4\n",
        "settings.json": '{"name": "x", "kind": "y"}',
    }.items():
        save(f"notes/{name}", content)
    assert read("notes") == ["first", "second", "last"]
    save("notes/b/rows.jsonl", "{oops")
    assert "rows.jsonl': broken JSON at line 1" in refusal(read, "notes")


@pytest.mark.parametrize(
    "source",
    ["", "notes", "out/a.JSONL.gz", "./a/b", "~/no/such", "/no/such", "C:\\a\\b", "here/typo"],
)
def test_missing_paths_are_not_hub_names(save, source):
    save("here/a.txt", "a")
    assert "no such file" in refusal(read, source)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "empty"),
        ("a.parquet", "", "empty"),
        ("a.csv", "\ufeff \r\n\t", "empty"),
        ("a.docx", "PK", "not a supported kind"),
        ("a.txt", "%PDF-1.7\n", "not a supported kind"),
        ("picture", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "not a supported kind"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "damaged gzip"),
        ("folder/empty.txt", "", "nothing readable"),
    ],
)
def test_early_refusals(save, name, content, cause):
    assert cause in refusal(check_source, save(name, content).split("/")[0])


BAD_FILES = {
    "late.jsonl": (jsonl({"text": "a"}) * 9000 + '{"text": oops}\n', "broken JSON at line 9001 "),
    "open.jsonl": ('{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "broken JSON at line 2 "),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b"}', "broken JSON at line 3 "),
    "null.jsonl": (jsonl({"text": None, "id": "abc"}), "no text found"),
    "header.csv": ("id,text\n", "no text found"),
    "two.csv": ("en,fr\nthe cat,le chat\nthe dog,le chien\n", "('en', 'fr'); give --column"),
    "ragged.csv": ("id,text\n1,a\n2,b,c\n", "broken CSV at line 3 "),
    "cut.parquet": (parquet(text=TEXTS)[:-20], "damaged Parquet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_refusals_while_reading(save, name):
    content, cause = BAD_FILES[name]
    assert cause in refusal(read, save(name, content))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n")])
def test_enormous_records_are_refused(save, name, start):
    assert "longer than 16,000,000" in refusal(read, save(name, start + "a" * 16_000_001))


@pytest.mark.parametrize(
    ("source", "splits", "expected"),
    [
        ("owner/set-v1.0", ["test", "train"], "owner/set-v1.0 None train"),
        ("owner/set:en", ["dev", "test"], "owner/set en dev"),
        ("owner/set:en:test", ["train", "test"], "owner/set en test"),
        ("owner/set::test", ["train", "test"], "owner/set None test"),
    ],
)
def test_hub_names(monkeypatch, source, splits, expected):
    def load_dataset(name, config, split, streaming):
        assert streaming
        rows = {s: datasets.Dataset.from_dict({"text": [f"{name} {config} {s}"]}) for s in splits}
        streams = {s: rows[s].to_iterable_dataset() for s in splits}
        return streams[split] if split else datasets.IterableDatasetDict(streams)

    check_source(source)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read(source) == [expected]


def test_hub_path_with_a_real_loader(save, tmp_path, monkeypatch):
    save("copy/test.csv", "text\na\nb\n")

    def load_dataset(name, config, **options):
        return datasets.load.load_dataset("./copy", cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/set") == read("owner/set::test") == ["a", "b"]


def test_unreachable_hub(monkeypatch):
    def load_dataset(*args, **options):
        raise ConnectionError("Couldn't reach the hub.\nDetails")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert "(Couldn't reach the hub); check the connection" in refusal(read, "owner/set")
