import pytest

from core.datasets.tables import read_table
from core.errors import UserError

PLAIN = 'text,x,note\n"red, left",1.5,\ncafé,2,b\n'
VARIANTS = {
    "plain.csv": PLAIN.encode(),
    "windows.csv": ("\ufeff" + PLAIN.replace("\n", "\r\n\r\n")).encode(),
    "ansi.csv": PLAIN.encode("cp1252"),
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
    table = read_table(tmp_path / name, ["text"])
    assert (table.column("text"), table.column("note")) == (["red, left", "café"], [None, "b"])
    assert [table.number(row, "x") for row in range(len(table))] == [1.5, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,x\n\nred, left,1\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", b"a,b\n1,2\n", "no header"),
        ("a.csv", "text,x\n　猫,1\n".encode("cp932"), r"data\.encoding"),
        ("a.csv", b"text,x\na,one\n", "line 2, column x: expected a number"),
        ("a.csv", "text,x\na,1\n".encode("utf-16")[:-1], "or it is damaged"),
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
        read_table(tmp_path / name, ["text"]).number(0, "x")
