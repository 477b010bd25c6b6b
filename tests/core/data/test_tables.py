import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.data import tables
from core.data.tables import number, records
from core.errors import UserError

PLAIN = 'text,x,note\n"red, left",1.5,\ncafé,2,b\n'
VARIANTS = {
    "plain.csv": PLAIN.encode(),
    "windows.csv": ("\ufeff" + PLAIN.replace("\n", "\r\n\r\n")).encode(),
    "european.csv": "My boxes;;\nText; X ;NOTE\nred, left;1,5;\n;;\ncafé;2;b".encode(),
    "excel.txt": 'text\tx\tnote\n"red, left"\t1.5\t\ncafé\t2\tb\n'.encode("utf-16"),
    "lines.jsonl": b'{"Text": "red, left", "x": 1.5, "note": null}\n\n'
    b'{"text": "caf\\u00e9", "x": 2, "note": "b"}',
    "titled.jsonl": '\ufeffBoxes\r\n{"text": "red, left", "x": "1,5"}\r\n'.encode()
    + '{"text": "café", "x": 2, "note": "b"}'.encode(),
    "list.json": '[\n{"TEXT": "red, left", "x": 1.5},\n{"text": "café", "x": 2, "note": "b"}]'.encode(
        "utf-16"
    ),
    "indexed.tsv": "\ttext\tx\tnote\n\tred, left\t1.5\t\n\tcafé\t2\tb\n".encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_tables_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name])
    rows = [row | {"x": number(row["x"])} for _, row in records(tmp_path / name, ["text"])]
    assert rows == [{"text": "red, left", "x": 1.5}, {"text": "café", "x": 2, "note": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,x\n\nred, left,1\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", b"a,b\n1,2\n", "no header"),
        ("a.csv", "text,x\ncafé,1\n".encode("latin1"), "line 2: this is not UTF-8"),
        ("a.csv", "text,x\n1,2\n“a”,1\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.csv", "text,x\na,1\n".encode("utf-16")[:-1], "UTF-16 text, but is damaged"),
        ("a.tsv", b'text\tx\n"big cup\t1\nthe 12" pizza\t2\n', "quote before 'big cup"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', "line 2"),
        ("a.csv", b"text,x,x\na,1,2\n", "two columns named x"),
        ("a.csv", b'text,x\na,"1,024"\n', "thousands or decimals"),
        ("a.csv", b"text,x,split\na,1,test\nb,1", "line 3: the last row lacks cells"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(records(tmp_path / name, ["text"]))


BYTE_ORDER_MARKS = [
    ("utf-8", b""),
    ("utf-8", codecs.BOM_UTF8),
    ("utf-16-le", codecs.BOM_UTF16_LE),
    ("utf-16-be", codecs.BOM_UTF16_BE),
]


@settings(max_examples=100)
@given(st.text("a é猫🐈\r\n\x0c\u2028"), st.sampled_from(BYTE_ORDER_MARKS), st.integers(1, 9))
def test_text_is_what_python_reads_wherever_the_chunks_end(tmp_path_factory, text, saved_as, chunk_bytes):
    encoding, mark = saved_as
    path = tmp_path_factory.getbasetemp() / "text.txt"
    path.write_bytes(mark + text.encode(encoding))
    assert tables.decode(path.read_bytes()) == text
    with path.open(encoding=tables.encoding_of(path), newline="") as file:
        expected = file.readlines()
    assert "".join(expected) == text
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_CHUNK_BYTES", chunk_bytes)
        assert list(tables.raw_lines(path)) == expected
