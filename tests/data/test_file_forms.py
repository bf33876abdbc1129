"""However a table is saved, it reads as its clean form does, or is refused by line."""

import datetime
import random
import subprocess
import sys

import openpyxl
import pandas as pd
import pytest

from node_cli.data.table import files
from node_cli.data.table import rows as data_rows
from node_cli.data.tabulate import to_frame
from node_cli.diagnostic import DiagnosticError

CLEAN = "t,x,y\n0,1234.5,0.25\n0.5,-2,\n2,3,4\n"
EXPECTED = "trajectory,split,t,x,y\n0,train,0.0,1234.5,0.25\n0,train,0.5,-2.0,\n0,train,2.0,3.0,4.0\n"
ROWS = CLEAN.split("\n", 1)[1]
SEMICOLONS = CLEAN.replace(",", ";")
SPACED = "0 1234.5 0.25\n0.5 -2 NA\n2 3 4\n"
FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": 't,x,y\n0,"1234,5","0,25"\n"0,5",-2,\n2,3,4\n',
    "spaces and decimal commas": "t x y\n" + SPACED.replace(".", ","),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\u202f234"),
    "typographic signs": CLEAN.replace("-2", "−２"),
    "fortran exponent": CLEAN.replace("0.25", "2.5D-01"),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "windows-1252": ("t (µs),x (°C),y\n" + ROWS).encode("cp1252"),
    "comments": "# a, b, c\n" + CLEAN.replace("2,3,4", "// paused\n2,3,4 # checked, twice"),
    "header in a comment": "# made by hand\n# t x y\n" + SPACED,
    "title": "Run 4,,\n,,\n" + CLEAN,
    "title as wide as the table": "Pendulum, room B, Monday\n" + CLEAN,
    "long preamble": "".join(f"Setting {name},{len(name)}\n" for name in "abcdefghijklmno") + CLEAN,
    "table of settings first": "Gain,Offset,Range\n1,0,10\n\n" + CLEAN,
    "stray quote in the title": 'A 5" wheel\n' + CLEAN,
    "group names": "Clock,Values,\n" + CLEAN,
    "units row": "t,x,y\ns,m,m/s\n" + ROWS,
    "unknown units": "t,x,y\nfortnights,furlongs,knots\n" + ROWS,
    "dashes for units": "t,x,y\n,-,-\n" + ROWS,
    "units in the header": "Time [s],X / m,y (m/s)\n" + ROWS,
    "name, symbol and unit": "ZEIT T / S,X/M,Y IN M\n" + ROWS,
    "units between spaces": "t (s) x (m) y (m/s)\n" + SPACED,
    "header over two lines": '"t\n(s)",x,y\n' + ROWS,
    "case and spaces": " T , X , Y \n" + ROWS.replace(",", " , "),
    "empty rows": CLEAN.replace("\n2,", "\n\n,,\n  \n2,") + ",,\n\n",
    "trailing separators": "t,x,y\n" + ROWS.replace("\n", ",\n"),
    "omitted last cell": CLEAN.replace("-2,", "-2"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "totals": CLEAN + "Total,1235.5,4.25\nEnd of data\n",
    "repeated header": CLEAN.replace("\n2,", "\nt,x,y\n2,"),
    "row order": "t,x,y\n2,3,4\n0,1234.5,0.25\n0.5,-2,\n",
    "column order": "y,x,t\n0.25,1234.5,0\n#N/A,-2,0.5\n4,3,2\n",
    "remarks": 't,x,y,note\n0,1234.5,0.25,"a, ""b""\nc"\n0.5,-2,,\n2,3,4,run #3\n',
    "remarks between tabs": "n\tt\tx\ty\nrun 1\t0\t1234.5\t0.25\nrun 1\t0.5\t-2\t\nrun 1\t2\t3\t4\n",
    "aligned with a gap": "  t     y       x\n  0  0.25  1234.5\n0.5            -2\n  2     4       3\n",
    "r row names": '"t" "x" "y"\n"1" 0 1234.5 0.25\n"2" 0.5 -2 NA\n"3" 2 3 4\n',
    "markdown": "| t | x | y |\n|---|---|---|\n| 0 | 1234.5 | 0.25 |\n| 0.5 | -2 | |\n| 2 | 3 | 4 |\n",
    **{word: CLEAN.replace("-2,", f"-2,{word}") for word in ("NA", "NaN", "n/a", "null", ".", "-", "?")},
}


def as_csv(dataset):
    return to_frame(dataset).to_csv(index=False, lineterminator="\n")


@pytest.mark.parametrize("form", FORMS)
def test_a_form_reads_as_the_clean_file(load, form):
    assert as_csv(load(FORMS[form], ["x", "y"])) == EXPECTED


@pytest.mark.parametrize(
    ("form", "note"),
    [
        ("title", "line 1 above"),
        ("units row", "line 2 under the header"),
        ("totals", "lines 5, 6 below"),
        ("omitted last cell", "too few cells on line 3"),
        ("remarks", "not used: 'note'"),
        ("thousands commas", "1,234.5"),
        ("windows-1252", "Windows-1252"),
        ("n/a", "'n/a' read as missing"),
    ],
)
def test_what_is_skipped_or_guessed_is_noted(load, form, note):
    assert note in "\n".join(load(FORMS[form], ["x", "y"]).notes)


@pytest.mark.parametrize("cell", ["about 3", "inf", "1e999", "#DIV/0!", "1_0", "10²", "<0.1", "(2)", "1.2.3"])
@pytest.mark.parametrize("row", [0, 2])
def test_a_bad_cell_is_named_by_file_line_and_column(refusal, cell, row):
    rows = "".join(f"{t},{cell if t == row else 1.5}\n" for t in range(3))
    found = refusal(f"# made by hand\n\nt,x\n{rows}")
    assert found.file.endswith("data.csv")
    assert found.line == 4 + row
    assert f"Column 'x' has '{cell}'" in found.message


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ('t,n,x\n0,"a\nb",1\n1,c,2\n2,d,oops\n', 5, "'oops'"),
        ("0,oops\n1,2\n2,3\n", 1, "'oops'"),
        ("t,x\n0,1,5\n1,2,5\n", 2, "decimal comma"),
        ('t,x\n0,1\n1,"2\n2,3\n', 3, "never closes"),
        ("t x y\n0 1.5 2.5\n1 2.5\n2 1.5 2.5\n", 3, "do not line up"),
        ("t,x\n0,1\n,2\n2,3\n", 3, "no time"),
        ("t,x\n0,1\n1,2\nlater,3\n", 4, "'later'"),
        ("t;x\n0;1,5\n1;2,5\n2;3.5\n", 4, "decimal mark"),
        ("", None, "empty"),
        ("t,x\n", None, "no rows"),
        (b"\x1f\x8b\x08\x00\x01\x02", None, "gzip"),
        (b"\x80\x04\x95\x00\x01\x02", 1, "binary"),
        (b"PK\x03\x04 cut short", None, "Excel"),
        (b"PAR1\x00 cut short", None, "Parquet"),
        (b"\xd0\xcf\x11\xe0", None, ".xls"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(refusal, content, line, cause):
    found = refusal(content, time=0)
    assert found.line == line
    assert cause in str(found)


def test_a_comma_before_three_digits_needs_evidence_or_a_key(load, refusal):
    text = "t;x\n0;1,234\n1;2,500\n"
    assert "dataset.decimal" in refusal(text).fix
    assert load(text, decimal="comma").stacked("x").tolist() == [1.234, 2.5]
    assert load(text, decimal="point").stacked("x").tolist() == [1234, 2500]
    assert load(text + "2;0,500\n").stacked("x").tolist() == [1.234, 2.5, 0.5]
    assert load(text + "2;1,000,000\n").stacked("x").tolist() == [1234, 2500, 1e6]
    assert load(text.replace("\n1;", "\n0,5;")).stacked("x").tolist() == [1.234, 2.5]
    assert load(text.replace("\n1;", "\n0.5;")).stacked("x").tolist() == [1234, 2500]


def test_a_point_before_three_digits_is_a_fraction_unless_the_file_suggests_otherwise(load, refusal):
    assert load("t,x\n0,987\n1,1.234\n").stacked("x").tolist() == [987, 1.234]
    assert load("t;x\n0,5;987\n1;1.234\n").stacked("x").tolist() == [987, 1234]
    assert "dataset.decimal" in refusal("t;x\n0;987\n1;1.234\n").fix


def test_one_column_with_decimal_commas_is_not_taken_for_two(load, refusal):
    assert "dataset.decimal" in refusal("x\n20,5\n21,25\n", dt=1).fix
    assert load("x\n20,5\n21,25\n", dt=1, decimal="comma").stacked("x").tolist() == [20.5, 21.25]


@pytest.mark.parametrize("text", ['x\n""\n1\n2\n', "x,y\nNaN,NaN\n1,1\n2,2\n", "x,y\nLOD,LOD\n1,1\n2,2\n"])
def test_a_missing_sample_keeps_its_place_in_time(load, text):
    (record,) = load(text, dt=2, missing=["LOD"]).trajectories
    assert record.t[record.columns["x"] > 0].tolist() == [2, 4]


def test_floats_round_trip_exactly(load):
    generator = random.Random(0)
    values = [generator.uniform(-1, 1) * 10.0 ** generator.randint(-300, 300) for _ in range(1200)]
    text = "t;x\n" + "".join(f"{row};{value!r}\n" for row, value in enumerate(values))
    assert load(text).stacked("x").tolist() == values
    assert load(text.replace(".", ",")).stacked("x").tolist() == values


def test_keys_settle_what_cannot_be_guessed(load):
    text = "実験\n1~2~3\n0~5~-999\n1~LOD~7\n".encode("shift_jis")
    dataset = load(
        text, ["2", "3"], time=0, header=2, separator="~", encoding="shift_jis", missing=["LOD", -999]
    )
    assert as_csv(dataset) == "trajectory,split,t,2,3\n0,train,0.0,5.0,\n0,train,1.0,,7.0\n"


def test_a_header_may_be_numbers_after_the_time(load):
    assert load("Time,10,20\n0,1,2\n1,3,4\n").stacked("20").tolist() == [2, 4]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


CELLS = [["Run 4"], [], ["t", "x", "y"], ["s", "m", "m"], [0, 1234.5, "0,25"], [0.5, -2], [], [2, 3, 4]]


def test_a_workbook_reads_as_the_clean_file(load, tmp_path):
    dataset = load(path=workbook(tmp_path / "a.xlsx", About=[["Notes"]], Data=CELLS))
    assert as_csv(dataset) == EXPECTED
    assert dataset.trajectories[0].lines.tolist() == [5, 6, 8]


def test_a_workbook_with_two_tables_needs_its_sheet_named(load, refusal, tmp_path):
    path = workbook(tmp_path / "a.xlsx", One=[["t", "x"], [0, 1], [1, "#DIV/0!"], [2, 3]], Two=CELLS)
    assert "dataset.sheet" in refusal(path=path).fix
    assert as_csv(load(path=path, sheet="two")) == as_csv(load(path=path, sheet=1)) == EXPECTED
    assert refusal(path=path, sheet="One").line == 3
    assert "'Two'" in refusal(path=path, sheet="Twoo").fix


def test_a_workbooks_date_and_time_cells_become_seconds(load, tmp_path):
    rows = [[datetime.date(2024, 1, day), datetime.time(6, 0, day), 1.234] for day in (1, 3)]
    (record,) = load(path=workbook(tmp_path / "a.xlsx", Data=[["Date", "Time", "x"], *rows])).trajectories
    assert record.t.tolist() == [0, 2 * 86400 + 2]
    assert record.columns["x"].tolist() == [1.234, 1.234]


def test_parquet_keeps_its_floats_ids_and_time_index(load, tmp_path):
    times = pd.to_datetime(["2024-03-31 01:30", "2024-03-31 03:30"]).tz_localize("Europe/Berlin")
    pd.DataFrame({"id": [7, 7], "x": [0.1 + 0.2, 1.234], "y": [None, 1.0]}, times).to_parquet(
        tmp_path / "a.pq"
    )
    dataset = load(path=str(tmp_path / "a.pq"), trajectory="id")
    assert as_csv(dataset).splitlines()[1:] == [
        "7,train,0.0,0.30000000000000004,",
        "7,train,3600.0,1.234,1.0",
    ]


@pytest.mark.parametrize(
    ("module", "content", "extra"),
    [("openpyxl", b"PK\x03\x04", "excel"), ("pyarrow.parquet", b"PAR1\0", "parquet")],
)
def test_a_missing_extra_is_named(refusal, monkeypatch, module, content, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"node-train[{extra}]" in refusal(content).fix


def test_data_over_the_limits_is_refused(refusal, monkeypatch, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(files.MAX_BYTES + 1)
    assert "500 MB" in refusal(path=str(tmp_path / "huge.csv")).message
    monkeypatch.setattr(data_rows, "MAX_CELLS", 8)
    assert "8 cells" in refusal(CLEAN).message


def test_a_damaged_file_loads_or_is_refused_but_never_crashes(load):
    generator = random.Random(0)
    texts = [text for text in FORMS.values() if isinstance(text, str)]
    texts += [
        "Date;Time;x\n13/01/24;23:59:01,5;1\n14/01/24;0:00:01;2\n",
        "2 Jan 2024 1:00 PM,1\n2024-01-03,2\n",
    ]
    outcomes = set()
    for _ in range(600):
        characters = list(generator.choice(texts))
        for _ in range(generator.randint(1, 4)):
            place = generator.randrange(len(characters) + 1)
            characters[place : place + generator.randint(0, 6)] = generator.choice(',;\t "\n#.:-/0ax')
        try:
            outcomes.add(bool(load("".join(characters)).trajectories))
        except DiagnosticError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_reading_a_table_does_not_import_torch():
    code = "import sys, node_cli.data.table.load, node_cli.data.image; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
