import pytest

from kairkit.core.errors import InputError
from kairkit.media.csv_files import read_csv

PLAIN = 'img_id,bbox,query\na.jpg,"[1, 2, 3, 4]",the café\nb.jpg,"[5, 6, 7, 8]",a dog\n'
ROWS = [
    {"img_id": "a.jpg", "bbox": "[1, 2, 3, 4]", "query": "the café"},
    {"img_id": "b.jpg", "bbox": "[5, 6, 7, 8]", "query": "a dog"},
]
SAVED_AS = {
    "plain": PLAIN.encode(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 without a mark": PLAIN.encode("utf-16-be"),
    "windows-1252": PLAIN.encode("cp1252"),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "semicolons": "sep=;\nimg_id;bbox;query\na.jpg;[1, 2, 3, 4];the café\nb.jpg;[5, 6, 7, 8];a dog".encode(),
    "tabs": "query\timg_id\tbbox\nthe café\ta.jpg\t[1, 2, 3, 4]\na dog\tb.jpg\t[5, 6, 7, 8]\n".encode(),
    "headings": PLAIN.replace("img_id,bbox,query", '" Img ID ", BBOX ,Query').encode(),
    "spaces": PLAIN.replace(',"', ' , "').replace('",', '" , ').replace("a dog", "a\xa0dog ").encode(),
    "empty rows": PLAIN.replace("\n", "\n\n,,\n").encode(),
    "title": ('Boxes, 5" and up;;\n\n' + PLAIN).encode(),
    "other columns": "".join(f",x,{line},,\n" for line in PLAIN.splitlines()).encode(),
    "two files joined": PLAIN.replace("b.jpg", "\ufeffimg_id,bbox,query\nb.jpg").encode(),
}


def read(tmp_path, content, parse=lambda row: row.cells, columns=("img_id", "bbox", "query"), optional=()):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_csv(tmp_path / "a.csv", columns, parse, optional)


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, form):
    assert read(tmp_path, SAVED_AS[form]) == ROWS


def test_rows_know_their_line_in_the_file(tmp_path):
    content = "Title\n" + PLAIN.replace("the café\n", '"the\ncafé"\n\n')
    assert read(tmp_path, content, lambda row: (row.number, row.where[-6:])) == [(0, "line 3"), (1, "line 6")]


def test_optional_columns_may_be_absent_or_empty(tmp_path):
    rows = read(tmp_path, "name;folder\na,1;x\nb\n", columns=["name"], optional=["folder", "label"])
    assert rows == [{"name": "a,1", "folder": "x"}, {"name": "b", "folder": ""}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("img_id,bbox,query\n", "no rows"),
        ("Title\nimg_id,box,query\n", "no column bbox.*line 2 reads: img_id,box,query"),
        ("img_id,bbox,query,Query\n", "names query twice"),
        (PLAIN.replace('"', ""), "line 2: there are more cells than headings"),
        (PLAIN.replace("a dog", ""), "line 3: there is no query"),
        (PLAIN.replace("the café", '"the café'), "line 2: a quote is left open"),
        (PLAIN.replace("dog", "d\0g"), "line 3: a null character"),
        (b"PK\x03\x04....", "workbook"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=f"a.csv.*{message}"):
        read(tmp_path, content)


def test_bad_rows_are_reported_together(tmp_path):
    with pytest.raises(InputError, match=r"(?s)line 2: .*'x'.*line 12: .*And 2 more rows"):
        read(tmp_path, "n\nx\n1\n" + "y\n" * 11, lambda row: int(row.cells["n"]), columns=["n"])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.csv"):
        read_csv(tmp_path / "absent.csv", ["n"], str)
