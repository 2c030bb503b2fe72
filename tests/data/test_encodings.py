"""Bytes become the text that was saved, or the user is told."""

import gzip
import os

import pytest
from hotcold.data.prompts import read_whole
from hotcold.data.sources import checked_sources, read_source
from hotcold.runtime.system.errors import HotcoldError

FRENCH = "« À demain », dit-elle. Le cœur de la ville s’éveille déjà.\n"  # noqa: RUF001
RUSSIAN = "Это обычный русский текст, который сохранили в старой кодировке.\n"
ENGLISH = "The river rises in the hills and runs down to the sea.\n"
LEGACY = {
    "French": (FRENCH, "cp1252"),
    "guillemets": ("Il a écrit «\xa0À\xa0» au tableau, puis il est allé déjeuner.\n" * 9, "cp1252"),
    "German": ("Die Straße führt über die Brücke zum Bahnhof.\n", "cp1252"),
    "Spanish": ("¿Dónde está el niño? Mañana irá a la estación.\n", "cp1252"),
    "Portuguese": ("Não há razão para preocupação, disse a irmã.\n", "cp1252"),
    "pounds": (ENGLISH * 50 + "The toll was £40 a year.\n", "cp1252"),
    "quotes": (ENGLISH * 50 + "“Come in,” she said.\n", "cp1252"),
    "late accent": (ENGLISH * 40_000 + FRENCH, "cp1252"),
    "late Russian": (ENGLISH * 2000 + RUSSIAN * 3, "cp1251"),
    "Polish": ("Mój dziadek mieszkał w Łodzi przez pięćdziesiąt lat.\n", "cp1250"),
    "Czech": ("Včera večer jsme šli na dlouhou procházku podél řeky.\n", "cp1250"),
    "Turkish": ("Çocuklar bahçede oynuyor, köpek kapının önünde uyuyor.\n", "cp1254"),  # noqa: RUF001
    "Russian": (RUSSIAN, "cp1251"),
    "KOI8": (RUSSIAN, "koi8-r"),
    "Greek": ("Χθες το βράδυ περπατήσαμε δίπλα στο ποτάμι.\n", "cp1253"),
    "Japanese": ("これは古い文字コードで保存された日本語の文章です。\n" * 2000, "shift_jis"),
    "Chinese": ("昨天晚上我们沿着河边散步了很久。\n", "gbk"),
    "Korean": ("어제 저녁에 우리는 강을 따라 오래 산책했습니다.\n", "cp949"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "a.txt").write_bytes(content)
        (source,) = checked_sources(tmp_path / "a.txt", encoding=encoding)
        return "".join(read_source(source))

    return read


@pytest.mark.parametrize("name", LEGACY)
def test_code_pages_are_found_and_named(read, capsys, name):
    text, encoding = LEGACY[name]
    assert read(text.encode(encoding)) == text
    (notice,) = capsys.readouterr().err.splitlines()
    named = notice.partition("read as ")[2].split()[0]
    assert text.encode(encoding).decode(named) == text and "--encoding" in notice


@pytest.mark.parametrize(
    "text",
    [
        "a",
        "é",
        "1 +AGE- 2 ~{ab~}",
        "\x1b[31mred\x1b[0m\n" * 9,
        "The end\x1a",
        "GIF89a is how such a picture begins.",
        "ARROW1,ARROW2\n" + ENGLISH,
        "Lost \ufffd before it was saved",
        "# coding: latin-1\nname = 'é'\n",
        ENGLISH * 40_000 + RUSSIAN,
        "a" + "字" * 50_000,
    ],
    ids=lambda text: ascii(text[:12]),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_is_read_without_a_word(read, capsys, text, encoding):
    assert read(text.encode(encoding)) == text
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("text", [FRENCH, RUSSIAN * 400], ids=["French", "Russian"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_with_and_without_its_mark(read, text, mark, encoding):
    content = (mark + text).encode(encoding)
    assert read(content) == read(content, encoding) == text


def test_a_given_encoding_wins(read, capsys):
    assert read(FRENCH.encode("mac-roman"), "mac-roman") == FRENCH
    assert read(gzip.compress(ENGLISH.encode("cp037")), "CP037") == ENGLISH
    assert capsys.readouterr().err == ""


def test_bytes_that_cannot_be_decoded_are_told_of(read, capsys):
    assert read(RUSSIAN.encode() * 400 + b"caf\xe9 noir") == RUSSIAN * 400 + "caf\ufffd noir"
    assert read(FRENCH.encode() + b"\xe9 \xe9.", "utf8") == FRENCH + "\ufffd \ufffd."
    notices = capsys.readouterr().err.splitlines()
    assert ["bytes that are not utf-8" in notice for notice in notices] == [True, True]


def test_a_damaged_byte_after_a_page_leaves_the_rest_as_utf8(read):
    page = RUSSIAN * 40
    assert read(page.encode() + b"\xe9 " + page.encode()) == f"{page}\ufffd {page}"


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        (b"text", "latin-99", "not a known encoding"),
        (b"text", "base64", "not a known encoding"),
        (b"text", "", "not a known encoding"),
        (b"t\0e\0x\0t\0", "utf-16", "check --encoding"),
        (b"%PDF-1.7\n", "cp1252", "not a supported kind"),
        (b"GIF89a \0 \0\x80\0\0" + b"\xff\0" * 40, None, "not a supported kind"),
        (b"{\\rtf1 text}", None, "not a supported kind"),
    ],
)
def test_refusals(read, content, encoding, cause):
    with pytest.raises(HotcoldError, match=cause):
        read(content, encoding)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")  # noqa: PTH112
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_pipe_is_read_as_a_file_is(tmp_path, pack, encoding):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(pack(FRENCH.encode(encoding)))
        assert read_whole(tmp_path / f"/dev/fd/{reader}") == FRENCH
