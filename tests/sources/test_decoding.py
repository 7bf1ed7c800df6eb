import codecs

import pytest

from ampmigrate.sources import Tree, UnreadableSource, find_trees

BOM = codecs.BOM_UTF8
READABLE = {
    "gbk on the coding line": ("# coding: gbk 中\n".encode("gbk"), "# coding: gbk 中\n"),
    "empty": (b"", ""),
    "utf-8": ("é = 1\n".encode(), "é = 1\n"),
    "bom": (BOM + b"x = 1\n", "x = 1\n"),
    "bom and coding line": (BOM + b"# coding: UTF-8\n", "# coding: UTF-8\n"),
    "mixed line ends": (b"a\r\nb\rc\nd", "a\r\nb\rc\nd"),
    "latin-1": (b"# coding: latin-1\n'\xe9'\n", "# coding: latin-1\n'é'\n"),
    "coding on line two": (b"#\r# coding: gbk\r'\xd6\xd0'", "#\r# coding: gbk\r'中'"),
    "non-ascii before coding": (b"# \xe9\n# coding: cp1252\n", "# é\n# coding: cp1252\n"),
}
UNREADABLE = {
    "invalid byte": (b"a\r\nb\r\n\xe9 = 1\r\n", 3, "0xe9 is not valid utf-8"),
    "coding too late": (b"\n\n# coding: latin-1\n'\xe9'\n", 4, "not valid utf-8"),
    "unknown codec": (b"# coding: klingon\n", 1, "klingon"),
    "not a text codec": (b"# coding: hex\n", 1, "hex"),
    "bom against coding": (BOM + b"# coding: latin-1\n", 1, "BOM"),
    "no round trip": (b"# coding: cp932\n'\x87\x90'\n", 1, "would change its bytes"),
}


def read(data):
    tree = Tree.from_texts({"a.py": data})
    return tree.read(tree.files[0])


@pytest.mark.parametrize(("data", "text"), READABLE.values(), ids=READABLE)
def test_decodes_and_encodes_back(data, text):
    source = read(data)
    assert source.text == text
    assert source.encode(text) == data


@pytest.mark.parametrize(("data", "line", "reason"), UNREADABLE.values(), ids=UNREADABLE)
def test_says_where_and_why_it_cannot_decode(data, line, reason):
    with pytest.raises(UnreadableSource, match=reason) as caught:
        read(data)
    assert (caught.value.path.name, caught.value.line) == ("a.py", line)


def test_file_that_vanished_has_no_bytes_and_cannot_be_read(tmp_path):
    (tmp_path / "a.py").touch()
    (tree,) = find_trees([tmp_path])
    (tmp_path / "a.py").unlink()
    assert tree.searchable(tree.files[0]) == b""
    with pytest.raises(UnreadableSource, match="No such file"):
        tree.read(tree.files[0])


def test_overlay_keeps_the_encoding_and_leaves_the_original_tree_alone():
    tree = Tree.from_texts({"b.py": "b\n", "a.py": BOM + b"old\n", "notes.txt": ""})
    first, second = tree.files
    overlay = tree.with_texts({first: "new\n"})
    assert (overlay.searchable(first), overlay.read(first).text) == (BOM + b"new\n", "new\n")
    assert overlay.read(second).text == "b\n"
    assert overlay.other_files == (tree.root / "notes.txt",)
    assert tree.read(first).text == "old\n"
