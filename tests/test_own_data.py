"""A researcher's files, as people save them."""

import csv
import io
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

from nnkernels.data.own import Reading, read_examples
from tests.architectures import normal

pytestmark = pytest.mark.usefixtures("in_empty_folder")

CLEAN = "mass,top speed,colour,price\n1.5,200,red,10.25\n2.25,180,blue,7\n0.5,90,red,-3.5\n"
X, Y = [[1.5, 200, 0, 1], [2.25, 180, 1, 0], [0.5, 90, 0, 1]], [10.25, 7, -3.5]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "mark and Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Cars of 2026\n\n" + CLEAN,
    "spreadsheet's title": "Cars, by price;;;\n;;;\n" + EUROPEAN,
    "names": CLEAN.replace("mass,top speed", " Mass ,TOP_SPEED").replace("price", "Price "),
    "the target as title": "Price\n\n" + CLEAN,
    "NumPy's header": "# " + CLEAN.replace("-", "\N{MINUS SIGN}"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "invisible marks": CLEAN.replace("top speed", "top\xa0speed\u200b"),
    "pandas' index": "".join(map("{},{}\n".format, ["", 0, 1, 2], CLEAN.splitlines(), strict=True)),
    "identifiers": "".join(map("{},{}\n".format, ["ID", 7, 8, 9], CLEAN.splitlines(), strict=True)),
    "last separator": CLEAN.replace("\n", ",\n"),
}


def read(train, test=CLEAN, **options):
    paths = Path("train[1].csv"), Path("test.csv")
    for path, text in zip(paths, (train, test), strict=True):
        path.write_bytes(text.encode())
    return read_examples(*paths, "price", Reading(**options))


def assert_clean(data):
    assert_array_equal([data.x, data.x_test], [X, X])
    assert_array_equal(data.y, Y)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_result(name):
    assert_clean(read(VARIANTS[name]))
    assert_clean(read(CLEAN, VARIANTS[name]))


def test_workbooks_and_parquet():
    book = openpyxl.Workbook()
    for row in [["Cars"], [], *csv.reader(io.StringIO(CLEAN))]:
        book.active.append([float(cell) if cell[-1].isdigit() else cell for cell in row])
    book.create_sheet("Notes", 0).append(["Weighed in May"])
    book.save("cars.xlsx")
    Path("cars.csv").write_text(CLEAN)
    duckdb.sql("SELECT colour, \"top speed\", mass FROM 'cars.csv'").write_parquet("cars.parquet")
    assert_clean(read_examples(Path("cars.xlsx"), Path("cars.parquet"), "price", Reading()))


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (CLEAN.replace("180", "fast"), CLEAN, "row 3,.* 'top speed', holds 'fast'"),
        (CLEAN.replace("0,", "0 km/h,"), CLEAN, "row 2,.* holds '200 km/h'"),
        (CLEAN.replace("2.25", ""), CLEAN, "row 3,.* 'mass', has no value"),
        (CLEAN.replace("-3.5", "NA"), CLEAN, "row 4,.* needs a target"),
        (CLEAN.replace("2.25", "2,25"), CLEAN, "row 3,.* has no name"),
        (CLEAN.replace("blue", "Red"), CLEAN, "Spell them alike"),
        (CLEAN.replace("colour", "mass"), CLEAN, "two columns named"),
        ("T,t,price\n1,2,3\n4,5,6\n", "T,price\n1,2\n", "no column 't'"),
        ("PRICE,price\n1,2\n4,5\n", "price\n1\n", "no column 'PRICE'"),
        (CLEAN, "Mass,MASS,top speed,colour\n1,2,3,red\n", "any of 'Mass', 'MASS'"),
        (CLEAN.replace("red", "red\0"), CLEAN, "not text in UTF-8"),
        (CLEAN.replace("price", "cost"), CLEAN, "names a column 'price'"),
        ("mass;price\n1,500;1\n2,250;2\n", CLEAN, "'1,500'.*--decimal"),
        (EUROPEAN, "mass;top speed;colour\n1.500;90;red\n", "'1.500'.*--decimal"),
        ("mass;price\n1;980\n2;1.840\n", "mass\n1\n", "'1.840'.*thousands"),
        ("mass;price\n1.100;1\n1.840;2\n", "mass\n980\n", "'1.100'.*thousands"),
        (EUROPEAN.replace("200", "1.200"), CLEAN, "'1.200'.*thousands"),
        ("mass,price\n1840,1.5\n980,2\n", "mass\n1.840\n980\n", "'1.840'.*thousands"),
        ("mass;price\n1.840;2.500\n2.125;3.250\n", "mass\n1.100\n", "'1.840'.*thousands"),
        ("mass,price\nND,1\nND,2\nND,3\n1.5,4\n2.5,5\n", CLEAN, "row 2,.* holds 'ND'"),
        (CLEAN.replace("red", '"'), CLEAN, "row 2,.* swallows rows"),
        (CLEAN, "mass,top speed,colour,price\n1,2,90,red,\n2,3,80,red,\n", "row names"),
        (CLEAN + "4.25,470,Total,13.75\n", CLEAN, "row 5,.* sums up"),
        (CLEAN, CLEAN + "1,1,May 2027,1\n" * 6, "'May 2027'.*--ignore"),
        (CLEAN, CLEAN.replace("blue", "green"), "test.csv, row 3,.* no training row"),
        (CLEAN, CLEAN.replace("mass", "weight"), "test.csv has no column 'mass'"),
    ],
)
def test_a_fault_is_named(train, test, cause):
    with pytest.raises(ValueError, match=cause):
        read(train, test)


def test_imputing_and_other_options():
    data = read(CLEAN.replace("2.25", "?"), CLEAN.replace("blue", "green"), impute=True)
    assert_array_equal([data.x[1], data.x_test[1]], [[1, 180, 1, 0], [2.25, 180, 0, 0]])
    assert "filled in 2 cells of 'mass', 'colour'" in str(data)
    assert_clean(read(CLEAN, CLEAN.replace("blue", "Blue"), impute=True))
    data = read(CLEAN, ignore=("Mass", "colour"), categorical=("top speed",))
    assert_array_equal(data.x, np.eye(3)[[1, 0, 2]])
    assert read(CLEAN, id=("mass",)).x.shape == (3, 3)
    assert read("mass;price\n1,500;1\n2,250;2\n", "mass\n1\n", decimal=",").x[1] == 2.25


def test_separators_of_thousands():
    assert read(EUROPEAN.replace("10,25", "1.839,95")).y[0] == 1839.95
    assert read(CLEAN.replace("10.25", '"1,234,567"')).y[0] == 1234567
    assert read("mass;price\n1;980\n2;1.840\n", "mass\n1\n", decimal=",").y[1] == 1840
    assert read("mass,price\n1,1.125\n2,1.840\n", "mass\n1\n").y[1] == 1.84


def test_decimal_commas_in_every_column():
    data = read("mass;price\n1,5;2,5\n2,5;3,5\n", "mass\n0,5\n")
    assert (data.x.tolist(), data.x_test.tolist()) == ([[1.5], [2.5]], [[0.5]])


def test_no_row_is_dropped_quietly():
    assert len(read(CLEAN, "mass,top speed,colour,n\n1,1,red,'t\n2,2,red,s'\n").x_test) == 2
    assert "empty rows left out: 1" in str(read(CLEAN, CLEAN.replace("7\n", "7\n,,,\n")))


def test_declared_categories():
    train, test = "part,code,price\nNa,1,0.5\nK,2,1.5\n", "part,code\nNa,2.0\n"
    assert read(train, test, categorical=("part", "code")).x_test.tolist() == [[0, 1, 0, 1]]


def test_sheets_with_numbers_and_with_text():
    book = openpyxl.Workbook()
    for name, rows in {"old": [[1.125, 1.5], [980, 2]], "new": [["1.840", 1]]}.items():
        sheet = book.create_sheet(name)
        for row in [["mass", "price"], *rows]:
            sheet.append(row)
    book.save(path := Path("book.xlsx"))
    with pytest.raises(ValueError, match="--sheet"):
        read_examples(path, path, "price", Reading())
    data = read_examples(path, path, "price", Reading(sheet=("old", "New"), decimal=","))
    assert (data.x.tolist(), data.x_test.tolist()) == ([[1.125], [980]], [[1840]])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding(encoding):
    (path := Path("old.csv")).write_text(CLEAN.replace("red", "grün"), encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read_examples(path, path, "price", Reading())
    assert_clean(read_examples(path, path, "price", Reading(encoding=(encoding,) * 2)))
    with pytest.raises(ValueError, match="one name for each"):
        read_examples(path, path, "price", Reading(encoding=(encoding,)))


@pytest.mark.parametrize("title", ["", "run 3\n"])
def test_what_numpy_saves_as_text(title):
    np.savetxt(path := Path("table.txt"), np.c_[X, Y], header=f"{title}a b c d price")
    assert_clean(read_examples(path, path, "price", Reading()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("price a b\n1 2 3\n4   6\n", "row 3, has 2 values"),
        ("# a price\n1 2 3\n4 5 6\n", "row 2, has 3 values"),
        ("1 2 3\n4 5 6\n", "no header"),
        ("a,price\n1 2\n4 5\n", "header's separator"),
    ],
)
def test_a_fault_between_spaces_is_named(text, cause):
    (path := Path("table.txt")).write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_examples(path, path, "price", Reading(impute=True))


def test_an_identifier_is_left_out_but_an_inner_diameter_is_not():
    table = "sample_id,Pipe ID,price\n7.0,0.5,1.5\n8.0,0.75,2\n"
    assert read(table, table).x.tolist() == [[0.5], [0.75]]


def test_an_identifier_does_not_pass_for_a_feature():
    with pytest.raises(ValueError, match="Rename 'n'"):
        read("N,b,price\n1,2,3\n4,5,6\n", "n,N,b\n1,2,3\n", id=("n",))
    with pytest.raises(ValueError, match="no column 'n'"):
        read("n,N,price\n1,2,3\n4,5,6\n", "N\n1\n", id=("n",))


def test_a_row_that_is_longer_than_a_cell_may_be():
    names = [f"{'gene' * 200}{number}" for number in range(200)]
    table = ",".join([*names, "price"]) + "\n" + ("1," * 200 + "2.5\n") * 2
    assert read(table, table).x_test.shape == (2, 200)


def test_names_that_differ_only_in_case():
    assert read("T,t,price\n1,2,3\n4,5,6\n", "t,T\n8,7\n").x_test.tolist() == [[7, 8]]


def test_arrays():
    images, labels = normal(0, 12, 4, 4, 1), np.arange(12) % 2
    np.savez("train.npz", images=images, Label=labels)
    np.save("test.npy", images[:3])
    data = read_examples(Path("train.npz"), Path("test.npy"), "label", Reading())
    assert (data.classes, data.x_test.shape) == (["0", "1"], (3, 4, 4, 1))
    np.savez("train.npz", x=X, y=["a", "", "b"])
    with pytest.raises(ValueError, match="no label in row 1"):
        read_examples(Path("train.npz"), None, "y", Reading())
    np.save("table.npy", np.c_[X, Y])
    np.save("test.npy", X)
    assert_clean(read_examples(Path("table.npy"), Path("test.npy"), "-1", Reading()))
    np.save("table.npy", np.array([{}]))
    with pytest.raises(ValueError, match="Python objects"):
        read_examples(Path("table.npy"), None, "-1", Reading())
