import io
import zipfile
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pytest
from pydantic import BaseModel

from tierline.base.errors import InvalidRequest
from tierline.tables.batch import BatchFile
from tierline.tables.sheet import Column, read_sheet
from tierline.tables.table import TableOptions

BILL = [
    Column("day", "moment", ["usage date"], required=True),
    Column("model"),
    Column("cost", "money", ["amount"], required=True),
]


@pytest.fixture
def read(tmp_path):
    def read(content, columns=BILL, name="in.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sheet(path, columns, TableOptions(**options))

    return read


@pytest.fixture
def column(read):
    """Each cell's value as text, or its problem."""

    def column(kind, *cells, **options):
        content = "n;x\n" + "".join(f"1;{cell}\n" for cell in cells)
        sheet = read(content, [Column("x", kind)], **options)
        by_line = {row.line: str(row.values["x"]) for row in sheet.rows}
        by_line |= {problem.line: problem.problem for problem in sheet.problems}
        return [by_line[line] for line in sorted(by_line)]

    return column


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


def values(sheet):
    assert sheet.problems == []
    return [tuple(row.values.values()) for row in sheet.rows]


@pytest.mark.parametrize(
    ("kind", "value", "cells"),
    [
        (
            "moment",
            "2026-03-31",
            "2026-03-31|31/03/2026|3/31/26|31.03.2026|31-Mar-26|2026/3/31|20260331|31MAR2026|"
            "March 31st, 2026|Tuesday, 31 March 2026",
        ),
        (
            "moment",
            "2026-03-31 17:05:00",
            "2026-03-31T17:05|31.03.2026 17:05|Mar 31, 2026 5:05\u202fPM|3/31/2026, 5:05:00 p.m.|"
            "31/Mar/26 5:05 PM|March 31, 2026 at 5:05pm",
        ),
        (
            "moment",
            "2026-03-31 17:05:00+00:00",
            "2026-03-31T17:05:00.000Z|2026-03-31 17:05 UTC|2026-03-31 17:05:00+00|1774976700|"
            "Tue, 31 Mar 2026 17:05:00 GMT|1774976700000|20260331T170500Z|31.3.2026 17:05 (UTC)",
        ),
        ("moment", "2026-03-31 00:05:00+01:00", "31 Mar 2026 12:05 AM GMT+1|2026-03-31 0:05 +0100"),
        ("moment", "2026-03-31 12:00:00-03:30", "2026-03-31 12 pm -03:30"),
        ("month", "2026-03-01", "2026-03|Mar 2026|03/2026|Mar-26|202603|2026M03|31/03/2026"),
        ("money", "1234.50", "$1,234.50|1.234,50 $|USD 1234.50|US$ 1,234.50|1 234,50 usd"),
        ("money", "-12.50", "(12.50)|($12.50)|$(12.50)|-$12.50|$-12.50|12,50-|(12,50 $)|$ (12.50)"),
        ("money", "0", "$ -|$0"),
        ("money", "0.000015", "1.5E-05|1,5e-5"),
        ("number", "123456.5", "1,23,456.5|123'456.5"),
        ("number", "None", "|NULL|n/a"),
    ],
)
def test_spellings_of_one_value(column, kind, value, cells):
    found = {cell: column(kind, cell)[0] for cell in cells.split("|")}
    assert found == dict.fromkeys(found, value)


@pytest.mark.parametrize(
    ("kind", "cell", "says"),
    [
        ("moment", "01/02/2026", "could be 2026-02-01 or 2026-01-02; give --dates dmy or"),
        ("month", "01.02.2026", "give --dates"),
        ("moment", "2026-02-30", "is not a date"),
        ("moment", "2026-13-01", "is not a date"),
        ("moment", "31 March", "is not a date"),
        ("moment", "46112", "is not a date"),
        ("moment", "2026-03-31 17:05 PM", "is not a date"),
        ("moment", "2026-03-31 17:05 CST", "ends in no clear time zone"),
        ("month", "03/26", "is not a month"),
        ("month", "13/2026", "is not a month"),
        ("money", "$1.234", "could be 1.234 or 1234; give --decimal"),
        ("money", "12,50 €", "is not in US dollars"),
        ("money", "EUR 12", "is not in US dollars"),
        ("money", "CA$12", "is not in US dollars"),
        ("money", "#DIV/0!", "is not a number"),
        ("money", "(-12)", "is not a number"),
        ("number", "12%", "is not a number"),
        ("number", "1e999999", "is not a number"),
        ("json", "{'a': 1}", "is not JSON"),
    ],
)
def test_a_doubtful_cell_is_refused(column, kind, cell, says):
    assert says in column(kind, cell)[0]


def test_the_rest_of_a_column_settles_a_cell(column):
    assert column("moment", "01/02/2026", "13/02/2026")[0] == "2026-02-01"
    assert column("moment", "01/02/2026", "02/13/2026")[0] == "2026-01-02"
    assert column("money", "1.234", "2,50 $")[0] == "1234"
    assert column("money", "1.234", "0.125")[0] == "1.234"


def test_a_column_that_proves_both_ways_or_neither_settles_nothing(column):
    assert "--dates" in column("moment", "01/02/2026", "13/02/2026", "02/13/2026")[0]
    assert "--dates" in column("moment", "01/02/2026", "2026-02-13", "13 Feb 2026", "02/02/2026")[0]
    assert "--decimal" in column("money", "1.234", "2,5", "2.5")[0]
    assert "--decimal" in column("money", "1.234", "25")[0]


def test_a_flag_settles_a_cell_and_refuses_one_that_goes_against_it(column):
    assert column("moment", "01/02/2026", "13/02/2026", "2026-01-13", date_order="mdy") == [
        "2026-01-02",
        "x: '13/02/2026' does not fit --dates mdy; mend either",
        "2026-01-13",
    ]


HEADER = ["Usage Date", "MODEL", "Amount"]
SAVED_AS = {
    "in.csv": "day,model,cost\n2026-03-01,7,1.234\n2026-03-31,é,0.3\n",
    "de.csv": (
        "Bill\n\nDay;Model;Cost\n01.03.2026;7;1,234 $\n;;\n31.03.2026;é;0,30 $\nTotal;;1,534 $\n"
    ).encode("cp1252"),
    "in.jsonl": '{"Day": "2026-03-01", "model": 7, "cost": 1.234}\n'
    '{"day": "2026-03-31", "model": "é", "cost": "0.3"}\n',
    "in.xlsx": workbook(
        About=[["Exported on Monday"]],
        Bill=[
            ["March's bill"],
            [],
            [None, *HEADER],
            [None, date(2026, 3, 1), 7, 1.234],
            [],
            [None, "31/03/2026", "é", 0.1 + 0.2, "a remark"],
        ],
    ),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_ways_of_saving_give_the_same_rows(read, name):
    assert values(read(SAVED_AS[name], name=name)) == [
        (date(2026, 3, 1), "7", Decimal("1.234")),
        (date(2026, 3, 31), "é", Decimal("0.3")),
    ]


def test_a_workbooks_own_dates_and_numbers_need_no_flag_and_heed_none(read):
    rows = [["at", "n"], [date(2026, 1, 2), 1.234], [datetime(2026, 1, 2), "1.234"]]
    columns = [Column("at", "moment"), Column("n", "number")]
    sheet = read(workbook(A=rows), columns, decimal_mark="comma", date_order="dmy")
    assert values(sheet) == [(date(2026, 1, 2), Decimal("1.234")), (datetime(2026, 1, 2), 1234)]


def test_a_formula_with_no_value_is_not_an_empty_cell(read):
    day = date(2026, 3, 1)
    sheet = read(workbook(A=[HEADER, [day, "=A1", 1], [], [day, "#N/A", 1], [day, "a", 2]]))
    assert [(p.line, p.problem.partition(";")[0]) for p in sheet.problems] == [
        (2, "MODEL: '=A1' has no value"),
        (4, "MODEL: '#N/A' has no value"),
    ]
    assert [row.line for row in sheet.rows] == [5]


TWO_MONTHS = workbook(
    March=[HEADER, ["2026-03-01", "a", 1]], April=[HEADER, ["2026-04-01", "a", 2]]
)


def test_a_sheet_is_chosen_by_name(read):
    assert values(read(TWO_MONTHS, sheet="april")) == [(date(2026, 4, 1), "a", 2)]


def other_zip():
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr("a.csv", "day,cost\n")
    return saved.getvalue()


@pytest.mark.parametrize(
    ("content", "options", "says"),
    [
        (TWO_MONTHS, {}, "has sheets March, April; choose one with --sheet"),
        (TWO_MONTHS, {"sheet": "May"}, "has no sheet 'May'; give one of March, April"),
        (TWO_MONTHS[:900], {}, "is a damaged workbook"),
        (other_zip(), {}, "another kind of zip file"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", {}, "is an old Excel workbook (.xls)"),
        (workbook(A=[]), {}, "has no rows"),
        ("day,cost\n", {"sheet": "A"}, "leave out --sheet"),
        ("day,price\n1,2\n", {}, ":1: there is no column 'cost' among day, price; name its"),
        ("day,cost,Cost\n1,2,3\n", {}, "column 'cost' is there twice"),
        ("day,cost\n1,2\n", {"headers": {"model": "SKU"}}, "there is no column 'SKU'"),
        ("day,cost\n1,2\n", {"headers": {"sku": "day"}}, "--column cannot set 'sku'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_trusted_is_refused_whole(read, content, options, says):
    with pytest.raises(InvalidRequest) as refusal:
        read(content, **options)
    assert says in str(refusal.value)


def test_a_header_can_be_mapped_or_left_out(read):
    sheet = read("day,model,cost,Net\n2026-03-01,a,5,4\n", headers={"cost": "net", "model": ""})
    assert values(sheet) == [(date(2026, 3, 1), None, 4)]
    assert sheet.notes[0].startswith("Left out columns: model, cost.")


class Order(BaseModel):
    code: str
    due: date
    weight: float


def test_tasks_are_read_from_a_workbook(tmp_path):
    rows = [
        ["Orders"],
        ["Code", "Due", "Weight"],
        [7, date(2026, 3, 1), 1.234],
        ["007", "01/02/2026", "1.234"],
        ["B", "13/02/2026", "0,5"],
    ]
    (path := tmp_path / "in.xlsx").write_bytes(workbook(A=rows))
    assert [(e.line, e.input) for e in BatchFile(path, Order.model_json_schema()).read()] == [
        (3, {"code": "7", "due": "2026-03-01", "weight": 1.234}),
        (4, {"code": "007", "due": "2026-02-01", "weight": 1234}),
        (5, {"code": "B", "due": "2026-02-13", "weight": 0.5}),
    ]
