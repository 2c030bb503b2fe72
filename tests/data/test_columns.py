"""A table gives all its text, or the user is told what was left; so does a file of prompts."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hotcold.data.prompts import read_prompts
from hotcold.data.sources import Source, read_source
from hotcold.runtime.system.errors import HotcoldError

PASSAGES = [f"Passage {n}, on the river that rises in the hills. " * 6 + "End." for n in range(4)]
KINDS = ["csv", "tsv", "json", "jsonl", "ndjson", "csv.gz", "jsonl.gz", "parquet"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def table(kind, rows, stem="a"):
    plain = kind.removesuffix(".gz")
    if plain == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), f"{stem}.parquet")
        return f"{stem}.parquet"
    if plain in ("csv", "tsv"):
        writer = csv.DictWriter(sink := io.StringIO(), rows[0], delimiter=",\t"[plain == "tsv"])
        writer.writeheader()
        writer.writerows(rows)
        text = sink.getvalue()
    else:
        text = json.dumps(rows) if plain == "json" else "\n".join(map(json.dumps, rows))
    return save(f"{stem}.{kind}", text if plain == kind else gzip.compress(text.encode()))


def read(name, *columns):
    return list(read_source(Source(name, columns)))


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("column", "others"),
    [
        ("chunk", {"document": "report.pdf"}),
        ("chunk", {"document": "The annual report of the river board.pdf"}),
        ("chunk", {"document": "https://example.org/" + "river/" * 30}),
        ("chunk", {"text": "texts/0001.txt"}),
        ("text", {"question": "Where does it rise?", "answer": "in the hills"}),
        ("story", {"article": "On rivers", "id": "17"}),
        ("text", {"url": "https://example.org/" + "river" * 200}),
    ],
)
def test_the_text_is_found_and_its_column_named(capsys, kind, column, others):
    assert read(table(kind, [others | {column: text} for text in PASSAGES])) == PASSAGES
    (notice,) = capsys.readouterr().err.splitlines()
    assert f"reading the column '{column}'" in notice


def test_a_hub_sets_columns_are_chosen_and_named(monkeypatch, capsys):
    rows = datasets.Dataset.from_dict({"document": list("abcd"), "chunk": PASSAGES})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows.to_iterable_dataset())
    assert read("owner/set::train") == PASSAGES
    assert "reading the column 'chunk'" in capsys.readouterr().err
    assert read("owner/set::train", "document") == list("abcd")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "A short post", "profile": PASSAGES[0]}, "A short post"),
        ({"question": "Why so?", "answer": "42", "profile": PASSAGES[0]}, chat("Why so?", "42")),
        ({"messages": chat("Hi", "Yes"), "profile": [{"a": PASSAGES[0]}]}, chat("Hi", "Yes")),
    ],
)
def test_in_doubt_the_usual_columns_stay_with_a_warning(capsys, record, expected):
    assert next(read_source(table("jsonl", [record] * 200))) == expected  # and no further
    notice, warning = capsys.readouterr().err.splitlines()
    assert "not 'profile" in notice
    assert all(words in warning for words in ("most of the text", "'profile", "--column"))


def test_a_chat_given_again_as_text_is_not_unread(capsys):
    record = {"instruction": "Say hi", "output": "Hi", "text": f"{PASSAGES[0]} Say hi ### Hi"}
    assert read(table("jsonl", [record] * 3)) == [chat("Say hi", "Hi")] * 3
    assert capsys.readouterr().err == "'a.jsonl': reading the columns 'instruction', 'output'.\n"


def test_records_of_another_layout_are_told_of_when_they_come(capsys):
    rows = [{"text": "a b"}] * 100 + [{"chunk": PASSAGES[0]}] * 2 + [{"messages": chat("a", "b")}]
    assert read(table("jsonl", rows)) == ["a b"] * 100 + [chat("a", "b")]
    notices = capsys.readouterr().err
    assert all(words in notices for words in ("record 101", "most of the text", "'messages'"))


def test_damage_past_what_is_used_is_not_met():
    documents = read_source(save("a.jsonl", '{"text": "a"}\n{"text": "b'))
    assert next(documents) == "a"
    with pytest.raises(HotcoldError, match="line 2"):
        next(documents)


@pytest.mark.parametrize("kind", KINDS)
def test_columns_can_be_named(kind):
    name = table(kind, [{"text": "Passage", "Question": "Why", "answer": "So", "fr": "Donc"}] * 2)
    assert read(name, "FR") == ["Donc"] * 2
    assert read(name, "fr", "text", "question") == ["Donc\n\nPassage\n\nWhy"] * 2
    assert read(name, "question", "answer") == [chat("Why", "So")] * 2
    with pytest.raises(HotcoldError, match=r"'txet'.*'text', 'question', 'answer', 'fr'"):
        read(name, "text", "txet")


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_nested_fields(kind):
    rows = [{"title": "Rivers", "parts": [{"context": text, "id": "x"}]} for text in PASSAGES]
    assert read(table(kind, rows)) == PASSAGES
    name = table(kind, [{"pair": {"en": "the cat", "fr": "le chat"}, "log": chat("a", "b")}] * 2)
    assert read(name, "pair.fr") == ["le chat"] * 2
    assert read(name, "pair") == ["the cat\nle chat"] * 2
    assert read(name, "log") == [chat("a", "b")] * 2
    with pytest.raises(HotcoldError, match=r"'pair\.en', 'pair\.fr'"):
        read(name)


def test_what_lies_beside_a_wrapped_list_is_named(capsys):
    name = save("a.json", json.dumps({"train": PASSAGES[:1], "test": PASSAGES[1:]}))
    assert read(name) == PASSAGES[:1]
    assert "inside 'train', and not 'test'" in capsys.readouterr().err
    assert read(name, "test") == ["\n".join(PASSAGES[1:])]


@pytest.mark.parametrize("header", ["id\ttext", "text\tid", "id\treview\tscore"])
def test_a_tsv_written_without_escapes_keeps_every_row_and_quote(header):
    shapes = ['"Open {}', 'Shut {}"', '"Yes," she said {}', 'A 5" nail {}', "Plain, {}"]
    for seed in range(60):
        choose = random.Random(seed).choice
        texts = [choose(shapes).format(number) for number in range(8)]
        row = header.replace("id", "1").replace("score", "2").replace("review", "text")
        lines = [header, *(row.replace("text", text) for text in texts)]
        assert read(save("a.tsv", "\n".join(lines))) == texts


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_what_the_csv_module_writes_is_read_back(kind):
    pieces = ["word", " ", ", ", '"', "\n", "\n\tindented", "é"]
    for seed in range(60):
        choices = random.Random(seed).choices
        texts = ["A" + "".join(choices(pieces, k=6)) for _ in range(5)]
        assert read(table(kind, [{"id": n, "text": text} for n, text in enumerate(texts)])) == texts


def test_an_unclosed_quote_in_a_csv_is_traced_to_its_line(capsys):
    with pytest.raises(HotcoldError, match="line 3 "):
        read(save("a.csv", 'id,text\n1,a\n2,"b\n3,c\n4,d\n'))
    read(save("a.csv", 'id,text\n1,a\n2,"b\n3,c\n4,5"\n'))
    assert "lines 3 to 5 are read as one row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "expected", "notice"),
    [
        ("1,The first one\n2,The second\n", ["The first one", "The second"], "'column 2'"),
        ("Where is it?\nOver there\n", ["Where is it?", "Over there"], "'column 1'"),
        ('text\nHe said, "hi" twice\n', ['He said, "hi" twice'], "'text'"),
        ("My export\nid,text\n1,a\n", ["a"], "above the header"),
        ("text,text\nThe first one,b\n", ["b"], "not 'column 1'"),
        ("id,text\n1,A line\nthat was broken\n", ["A line"], "from record 2"),
    ],
)
def test_untidy_tables(capsys, content, expected, notice):
    assert read(save("a.csv", content)) == expected
    assert notice in capsys.readouterr().err


def test_a_folder_names_what_it_skips_and_is_brief(capsys):
    for number in range(20):
        table("jsonl", [{"text": "a"}], f"set/{number}")
    table("csv", [{"body": "b"}], "set/other")
    for name, content in {"p.pdf": "%PDF-1.7", "s.csv": "a,b\n1,2\n", "empty.py": ""}.items():
        save(f"set/{name}", content)
    assert read("set") == ["a"] * 20 + ["b"]
    notices = capsys.readouterr().err
    assert len(notices.splitlines()) == 7
    assert all(words in notices for words in ("'body'", "p.pdf': skipped", "s.csv': skipped"))
    assert read("set", "body") == ["b"]
    with pytest.raises(HotcoldError, match=r"no column is named 'chunk'.*'text'"):
        read("set", "chunk")


PROMPTS = ['Say "hi", twice', "  Two\nlines ", "prompt 3"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", ["prompt", "text", "Question", "sentence"])
def test_prompts_come_from_every_kind_of_table(kind, column):
    name = table(kind, [{"id": "1", column: prompt} for prompt in PROMPTS])
    assert read_prompts(Path(name)) == PROMPTS
    assert read_prompts(Path(name), ["id"]) == ["1"] * 3


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt.gz", gzip.compress(b'one\r\n\r\n {"two"}\r\n', mtime=0), ["one", ' {"two"}']),
        ("a.jsonl", '{"text": "a", "prompt": "b", "answer": "c"}\n""\n"d"', ["b", "", "d"]),
        ("a.json", '{"prompt": "a", "examples": ["b"]}', ["a"]),
        ("a.csv", 'Where is it?\n"Here, or there"\n', ["Where is it?", "Here, or there"]),
    ],
)
def test_prompts_stay_as_written(name, content, expected):
    assert read_prompts(Path(save(name, content))) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *(("a.jsonl", f'"a"\n{bad}\n"b"', "Record 2") for bad in ("null", "7", "{}", "[]")),
        ("a.jsonl", json.dumps({"messages": chat("a", "b")}), "Record 1"),
        ("a.csv", "id,prompt\n1,a\n2,\n", "Record 2"),
        ("a.csv", "So, tell me of the river that runs here.\nNo, of the sea.\n", "--column"),
        ("a.csv", "prompt\n", "no prompts"),
        ("a.zip", "PK", "not a supported kind"),
    ],
)
def test_no_prompt_is_dropped_or_cut(name, content, cause):
    with pytest.raises(HotcoldError, match=cause):
        read_prompts(Path(save(name, content)))


def test_the_flags_reach_the_reader(hotcold, bundle):
    text = "Le cœur de la ville. " * 12
    save("a.csv", f"text,fr\nThe heart of the town,{text}\n".encode("mac-roman"))
    save("a.txt", text)
    save("old.txt", text.encode("mac-roman"))
    flags = ("--column", "fr", "--encoding", "mac-roman")
    scored = ("eval", bundle, "--tokens", 8, "--json", "--data")
    assert hotcold(*scored, "a.csv", *flags).json == hotcold(*scored, "a.txt").json
    generate = ("generate", bundle, "-n", 2, "--json")
    (batched,) = hotcold(*generate, "--prompts", "a.csv", *flags).json["completions"]
    for other in (hotcold(*generate, "-f", "old.txt", *flags[2:]).json, batched):
        assert other["prompt_tokens"] == hotcold(*generate, "-p", text).json["prompt_tokens"]
    hotcold(*generate, "-p", "a", *flags).assert_refused("--prompts")
    hotcold("bench", bundle, "--data", "a.csv", "--column", "de").assert_refused("'text', 'fr'")
    hotcold("finetune", "any", "-o", "out", *flags).assert_refused("--data")
