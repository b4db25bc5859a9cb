import csv
from datetime import UTC, date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import read_table


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_text(text)
        return read_table(tmp_path / "t.csv", **{"required": ["name", "x"], **options})

    return read


def column(*cells, delimiter=","):
    return f"name{delimiter}x\n" + "".join(f'a{delimiter}"{cell}"\n' for cell in cells)


@pytest.mark.parametrize(
    "text",
    [
        "name,x\na,1.5\n",
        "Results, March\n\n# a comment\n Name ; X \n\n;\na ; 1,5\n",
        "sep=;\nNAME;X;;\na;1.5;;\n",
        "\tname\tx\n0\ta\t1.5\n\tname\tx\n# the end\n",
    ],
)
def test_layouts_read_alike(table, text):
    read = table(text)
    assert read.columns == ("name", "x")
    assert [(row.text("name"), row.number("x"), row.date("absent")) for row in read] == [("a", 1.5, None)]


def test_names_and_aliases(table):
    read = table("Label,X,Peak VRAM (MiB),BatchSize\n", optional=["batch_size"], aliases={"name": ["label"]})
    assert read.columns == ("name", "x", "peak_vram_mib", "batch_size")
    assert table("name,x,y\n", aliases={"x": ["y", "x"]}).columns == ("name", "original_x", "x")


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["1,234", "5.5"], ",", [1234, 5.5]),
        (["1,234", "5,5"], ",", [1.234, 5.5]),
        (["1.234", "5,5"], ";", [1234, 5.5]),
        (["1 349,125", "\uff11\uff12"], ";", [1349.125, 12]),
        (["1.234", "7"], ",", [1.234, 7]),
        (["1.234,5", "1 234,5", "1'234.5", "1,23,456"], ";", [1234.5, 1234.5, 1234.5, 123456]),
        ([".5", "0,125", "1E+03", "N/A", ""], ",", [0.5, 0.125, 1000, None, None]),
    ],
)
def test_numbers_are_decided_by_their_column(table, cells, delimiter, values):
    assert [row.number("x") for row in table(column(*cells, delimiter=delimiter))] == values


def test_whole_numbers(table):
    assert [row.integer("x") for row in table(column("1,024", "2,000", "8"))] == [1024, 2000, 8]


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-05", "2024/3/5", "20240305", "05.03.2024", "5 March 2024", "Mar 5th, 2024", "05-Mar-24"),
        *("Tuesday, March 5, 2024", "2024-03-05T23:10:00Z", "2024-03-05 1:10 PM", "45356"),
    ],
)
def test_date_spellings(table, text):
    assert [row.date("x") for row in table(column(text))] == [date(2024, 3, 5)]


def test_a_later_row_settles_day_and_month(table):
    assert next(iter(table(column("01/02/2024", "13/02/2024")))).date("x") == date(2024, 2, 1)
    assert next(iter(table(column("01/02/2024", "02/13/2024")))).date("x") == date(2024, 1, 2)


def test_a_moment_keeps_its_zone(table):
    (row,) = table(column("2024-03-05T01:00:00+02:00"))
    assert row.moment("x") == datetime(2024, 3, 4, 23, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "getter", "message"),
    [
        (column("7", "1,234"), "number", r"t.csv:3: x '1,234' could be 1234 or 1.234; write"),
        (column("1.234", delimiter=";"), "number", "could be 1234 or 1.234"),
        (column("01/02/2024"), "date", "t.csv:2: .* could be 2024-02-01 or 2024-01-02; write"),
        *(
            (column(text), "date", "not a date")
            for text in ("March 2024", "5 Mar", "32-Mar-24", "2024-25-01")
        ),
        (column("2024-02-30"), "date", "not a date"),
        (column("12 MiB"), "number", "not a number"),
        (column("1e999"), "number", "not a number"),
        (column("1.5"), "integer", "not a whole number"),
        ("name,x\na,1,5\n", "number", "t.csv:2: 3 cells under 2 headings"),
        ('name,x\n"a,1\nb,2\n', "number", "t.csv:2: a quote is unclosed"),
        ("name,x,X\n", "number", "x appears twice"),
        ("name,y\n", "number", r"no column named x \(the closest row has name, y\)"),
    ],
)
def test_faults_name_the_place_and_the_cause(table, text, getter, message):
    with pytest.raises(InputError, match=message):
        [getattr(row, getter)("x") for row in table(text)]


@given(
    st.lists(st.tuples(st.integers(-(10**11), 10**11), st.dates(date(2000, 1, 1))), min_size=1, max_size=6),
    st.sampled_from([("", "."), (",", "."), (".", ","), (" ", ","), ("", ",")]),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y"]),
    st.sampled_from(",;\t"),
)
def test_a_table_is_read_right_or_refused(tmp_path_factory, rows, marks, spelling, delimiter):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    local = str.maketrans({",": marks[0], ".": marks[1]})
    with path.open("w", newline="") as stream:
        cells = [(f"{cents / 100:,.2f}".translate(local), day.strftime(spelling)) for cents, day in rows]
        csv.writer(stream, delimiter=delimiter).writerows([("x", "day"), *cells])
    read = read_table(path, required=["x", "day"])
    assert [row.number("x") for row in read] == [cents / 100 for cents, _ in rows]
    try:
        assert [row.date("day") for row in read] == [day for _, day in rows]
    except InputError:
        assert "/" in spelling and all(day.day <= 12 for _, day in rows)
