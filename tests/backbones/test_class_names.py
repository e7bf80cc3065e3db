"""The text for each class, from its name or from a file as people save it."""

import unicodedata

import pytest

from tcpl_plugin import TcplError
from tcpl_plugin.data.classes import class_texts

NAMES = ["007", "back_pack", "café", "DeskLamp"]
FILES = {
    "plain": 'class,text\n007,stapler\ncafé,"a bar, from inside"\n',
    "no header": '007,stapler\nback_pack,\ncafé,"a bar, from inside"',
    "Excel": "\ufeffsep=;\r\nClass;Text\r\n007;stapler\r\n;\r\ncafé;a bar, from inside\r\n",
    "semicolons alone": "007;stapler\ncafé;a bar, from inside\n",
    "tabs": "007\tstapler\ncafé\ta\xa0bar, from inside\n",
    "other columns": 'Our classes\ntext,count,class\nstapler,3,007\n"a bar, from inside",4,café\n',
    "macOS": unicodedata.normalize("NFD", '"007", "stapler"\n"café", "a bar, from inside"\n'),
}


@pytest.mark.parametrize("form", FILES)
def test_a_file_gives_texts_and_the_other_classes_keep_their_names(tmp_path, form):
    (tmp_path / "names.csv").write_bytes(FILES[form].encode())
    expected = ["a photo of a stapler.", "a photo of a back pack.", "a bar, from inside", "a photo of a desk lamp."]
    assert class_texts(NAMES, tmp_path / "names.csv") == expected


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        (b"class,text\nbackpack,rucksack\n", "line 2: 'backpack' is no class of the source. Did you mean 'back_pack'"),
        (b"7,stapler\n", "line 1: '7' is no class"),
        (b"007,a stapler, open\n", "line 1: it has too many cells"),
        (b"007,stapler\n007,spy\n", "line 2: '007' has another text"),
        (b"class,text\n", "must have rows of class,text"),
        ("café,bar".encode("cp1252"), "is not UTF-8 text"),
    ],
)
def test_a_fault_is_named(tmp_path, contents, fault):
    (tmp_path / "names.csv").write_bytes(contents)
    with pytest.raises(TcplError, match=fault):
        class_texts(NAMES, tmp_path / "names.csv")
