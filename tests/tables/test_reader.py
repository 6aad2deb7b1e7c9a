import csv
import json
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, TypeAdapter

from tierline.base.errors import InvalidRequest
from tierline.tables.batch import BatchFile
from tierline.tables.source import open_table
from tierline.tables.table import TableOptions


class Priority(Enum):
    low = "low"
    very_high = "very_high"


class Ticket(BaseModel):
    text: str
    order_id: str | None = None
    quantity: int = 1
    amount: Decimal | None = None
    weight: float | None = None
    due: date | None = None
    priority: Priority = Priority.low
    grade: Literal["A", "B"] = "A"
    urgent: bool = False
    tags: list[str] = []


class AllOptional(BaseModel):
    text: str = ""


@pytest.fixture
def batch(tmp_path):
    def make(content, input_type=Ticket, name="in.csv", option_columns=None, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return BatchFile(
            path,
            TypeAdapter(input_type).json_schema(),
            TableOptions(**options),
            option_columns or {},
        )

    return make


def inputs(batch):
    entries = batch.read()
    assert [entry.problem for entry in entries if entry.problem] == []
    return [entry.input for entry in entries]


def texts_and_problems(batch):
    entries = batch.read()
    texts = {entry.line: entry.input["text"] for entry in entries if not entry.problem}
    return texts, {entry.line: entry.problem for entry in entries if entry.problem}


PLAIN = 'text,order_id\n"Olá, José",007\nIt leaks,B42\n'
SAVED_AS = {
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "no last newline": PLAIN.strip(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 with no mark": PLAIN.encode("utf-16-le"),
    "cp1252": PLAIN.encode("cp1252"),
    "semicolons": "text;order_id\nOlá, José;007\nIt leaks;B42\n",
    "tabs": "text\torder_id\nOlá, José\t007\nIt leaks\tB42\n",
    "sep line": "sep=|\ntext|order_id\nOlá, José|007\nIt leaks|B42\n",
    "title": "Open tickets\n\n" + PLAIN,
    "comment": "# Exported on Monday\n" + PLAIN,
    "padded title": "Open tickets,\n" + PLAIN,
    "empty rows": PLAIN.replace("\nIt", "\n\n,\nIt") + "\n\n",
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "spaces after commas": 'text, order_id\n"Olá, José", 007\nIt leaks, B42\n',
    "two exports joined": PLAIN.replace("\nIt", "\n\ufefftext,order_id\nIt"),
}


@pytest.mark.parametrize("input_type", [Ticket, dict])
@pytest.mark.parametrize("way", SAVED_AS)
def test_ways_of_saving_give_the_same_tasks(batch, way, input_type):
    assert inputs(batch(SAVED_AS[way], input_type)) == [
        {"text": "Olá, José", "order_id": "007"},
        {"text": "It leaks", "order_id": "B42"},
    ]


@pytest.mark.parametrize(
    ("field", "cell", "value"),
    [
        ("order_id", "0017", "0017"),
        ("quantity", " 12 ", 12),
        ("quantity", "1 200", 1200),
        ("quantity", "\uff11\uff12", 12),
        ("amount", "1,234.50", "1234.50"),
        ("amount", "1.234,50", "1234.50"),
        ("amount", "\u22125,25", "-5.25"),
        ("amount", "0.12345678901234567890", "0.12345678901234567890"),
        ("amount", "($1,234.50)", "-1234.50"),
        ("weight", "12.5-", -12.5),
        ("weight", "0,5", 0.5),
        ("weight", "1.5E+3", 1500.0),
        ("due", " 2026-03-04", "2026-03-04"),
        ("priority", "Very High", "very_high"),
        ("grade", "b", "B"),
        ("grade", "A-", "A-"),
        ("urgent", "TRUE", True),
        ("urgent", "no", False),
        ("tags", '["a", "b"]', ["a", "b"]),
    ],
)
def test_a_cell_takes_its_fields_type(batch, field, cell, value):
    [read] = inputs(batch(f"text;{field}\nHi;{cell}\n"))
    assert (read[field], type(read[field])) == (value, type(value))


@pytest.mark.parametrize(
    ("field", "cell", "says"),
    [
        ("amount", "1.200", "'1.200' could be 1.200 or 1200; give --decimal"),
        ("quantity", "1,000", "'1,000' could be 1000 or 1.000; give --decimal"),
        ("weight", "NaN", "'NaN' is not a finite number"),
        ("weight", "#DIV/0!", "'#DIV/0!' is not a number"),
        ("weight", "1e999", "'1e999' is too large"),
        ("due", "03/04/2026", "'03/04/2026' could be 2026-04-03 or 2026-03-04; give --dates"),
        ("due", "86400", "'86400' is not a date"),
        ("tags", "a, b", """'a, b' is not JSON; write it as ["a", "b"]"""),
        pytest.param("tags", "[" * 100_000, "it is nested too deeply", id="deep"),
    ],
)
def test_a_doubtful_cell_is_refused(batch, field, cell, says):
    texts, problems = texts_and_problems(batch(f"text;{field}\nHi;{cell}\nNext;\n"))
    assert texts == {3: "Next"}
    assert problems[2].startswith(f"{field}: {says}")


def test_the_decimal_flag_settles_a_number(batch):
    content = "text;amount\nHi;1.200\nHo;1,5\n"
    assert [i["amount"] for i in inputs(batch(content, decimal_mark="comma"))] == ["1200", "1.5"]
    first, second = batch(content, decimal_mark="point").read()
    assert first.input["amount"] == "1.200"
    assert "'1,5' does not fit --decimal point" in second.problem


def test_columns_match_loosely_and_what_is_left_out_is_said(batch):
    file = batch(",Text,Order ID,Remarks,Quantity\n0,Hi,A1,seen,\n")
    assert inputs(file) == [{"text": "Hi", "order_id": "A1"}]
    assert file.notes == [
        "Left out columns that have no name: number 1.",
        "Left out columns that the workflow does not take: Remarks.",
    ]


@pytest.mark.parametrize(
    ("row", "says"),
    [
        (b'"never closed,B', "a quote is not closed"),
        (b'"he said "no" twice",B', "not doubled"),
        (b"one, two,B", "it has 3 cells and the header has 2"),
        (b"alone", "it has 1 cell and the header has 2"),
        (b"bad \xff\xfe bytes,B", "bytes that are not text"),
        (b",B", "'text' is empty"),
    ],
)
def test_a_bad_csv_row_is_named_by_its_physical_line_and_loses_no_other(batch, row, says):
    content = b'text,order_id\n"two\nlin\xc3\xa9s",A\n\n%s\nplain,C\n"quoted, and\nlong",D\n' % row
    texts, problems = texts_and_problems(batch(content))
    assert texts == {2: "two\nlinés", 6: "plain", 7: "quoted, and\nlong"}
    assert list(problems) == [5]
    assert says in problems[5]


def test_an_open_quote_that_a_later_row_happens_to_close_loses_no_row(batch):
    texts, problems = texts_and_problems(batch('text,order_id\n"open,A\nplain,B\nnail,5"\n'))
    assert (texts, list(problems)) == ({3: "plain", 4: "nail"}, [2])


def test_the_rest_of_a_broken_cell_does_not_become_a_task(batch):
    content = 'text\n"Dear team,\nit is\nthe "red" one"\nNext\n'
    texts, problems = texts_and_problems(batch(content))
    assert (texts, list(problems)) == ({5: "Next"}, [2])


def test_text_under_a_trailing_separator_is_not_dropped(batch):
    texts, problems = texts_and_problems(batch("text,order_id,\nHi,A,\nHello, world,B\n"))
    assert (texts, list(problems)) == ({2: "Hi"}, [3])


def test_damage_does_not_turn_utf8_into_cp1252(batch):
    content = "text\nJosé\n".encode() + b"cut \xe2\x80 and \xe9\n"
    texts, problems = texts_and_problems(batch(content))
    assert (texts, list(problems)) == ({2: "José"}, [3])


def test_damage_in_utf16_spoils_only_its_row(batch):
    content = "text\nbad \ud800 row\nfine\n".encode("utf-16", "surrogatepass")
    with pytest.raises(InvalidRequest):
        batch(content).read()
    texts, problems = texts_and_problems(batch(content, encoding="utf-16"))
    assert (texts, list(problems)) == ({3: "fine"}, [2])


@pytest.mark.parametrize("plain_rows", [0, 20_000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Gdzie jest moja przesyłka?"),
        ("cp1254", "Şifremi değiştiremiyorum"),
        ("cp1251", "Где мой заказ?"),
        ("cp932", "注文が届きません"),
        ("cp1252", "Le colis est arrivé abîmé"),
        ("utf-16", "上の注文"),
    ],
)
def test_another_encoding_is_read_and_named_with_a_sample(tmp_path, encoding, text, plain_rows):
    content = "text\n" + "Where is my order?\n" * plain_rows + f"{text}\n"
    (path := tmp_path / "in.csv").write_bytes(content.encode(encoding))
    with open_table(path, ["text"], TableOptions(), "") as table:
        assert table.rows[-1].value == {"text": text}
    [note] = table.notes
    assert f"line {plain_rows + 2} reads '{text}'" in note and "--encoding" in note


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["é", "a +AGE- ~{<:~} b", "<meta charset=koi8-r> ł", "a\x00b"])
def test_utf8_is_read_whatever_it_holds_and_needs_no_note(batch, encoding, text):
    file = batch(f"text\n{text}\n".encode(encoding))
    assert (inputs(file), file.notes) == ([{"text": text}], [])


def test_utf8_late_in_one_long_line_is_read(batch):
    rows = [{"text": "x" * 300_000}, {"text": "Łódź"}]
    assert inputs(batch(json.dumps(rows, ensure_ascii=False), name="in.json")) == rows


def test_the_flag_overrules_the_guess(batch):
    file = batch(("text\n" + "x" * 500 + " ³\n").encode("cp1252"), encoding="cp1250")
    assert inputs(file) == [{"text": "x" * 500 + " ł"}]
    assert "read as cp1250" in file.notes[0] and "xx ł'" in file.notes[0]
    assert len(file.notes[0]) < 200


def test_a_total_is_not_a_task(batch):
    file = batch("text,amount\nHi,1.50\nTotal,1.50\n")
    assert (len(inputs(file)), file.notes) == (1, ["Skipped line 3, which is a total."])
    assert len(inputs(batch("text,order_id\nHi,A\nTotal,B\n"))) == 2
    assert len(inputs(batch("text\nHi\nTotal\n"))) == 2


def test_in_a_file_of_one_column_separators_are_text(batch):
    lines = ["a, b", "c; d", "e | f", "g\th"]
    assert [i["text"] for i in inputs(batch("\n".join(["text", *lines])))] == lines


def test_a_workflow_that_takes_one_value_is_told_which_line_was_the_header(batch):
    file = batch("message\nHello\nBye\n", str)
    assert inputs(file) == ["Hello", "Bye"]
    assert file.notes == ["Took line 1 as the header: message"]


@pytest.mark.parametrize(
    ("content", "input_type", "says"),
    [
        ("", Ticket, "has no rows"),
        ("text\n", Ticket, "has no rows"),
        ("body,order_id\nHi,A\n", Ticket, "in.csv:1: there is no column 'text' among body, order"),
        ("text,Text\na,b\n", Ticket, "in.csv:1: column 'text' is there twice"),
        ("a,a\n1,2\n", dict, "in.csv:1: column 'a' is there twice"),
        ("body\nHi\n", AllOptional, "in.csv:1: the workflow takes none of body"),
        ("a,b\n1,2\n", str, "in.csv:1: the workflow takes a single value"),
        ("text\nHi, you\nHo, there\n", dict, "in.csv:1: 'text' could be a title"),
        ('"a,b\n1,2\n3,4\n', dict, "in.csv:1: a quote is not closed"),
        (b"a\xff,b\n1,\xc3\xa9\n", dict, "in.csv:1: it has bytes that are not text"),
        (b"PK\x03\x04\x14\x00", Ticket, "is a damaged workbook, or another kind of zip file"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_whole(batch, content, input_type, says):
    with pytest.raises(InvalidRequest) as refusal:
        batch(content, input_type).read()
    assert says in str(refusal.value)


@pytest.mark.parametrize(
    ("row", "says"),
    [
        (b'{"text": "cut', "not JSON"),
        (b"{'text': 'python'}", "not JSON"),
        (b'{"text": "a", "weight": NaN}', "NaN is not a finite number"),
        (b'{"text": "a", "weight": 1e999}', "1e999 is not a finite number"),
        (b'{"text": "a", "text": "b"}', "'text' is given twice"),
        (b'{"text": "\xff"}', "bytes that are not text"),
        pytest.param(b'{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_json_line_is_named_and_loses_no_other(batch, row, says):
    content = b'%s\r\n{"text": "a\xe2\x80\xa8b"}\r\n\r\n%s\r\n{"text": "c"}' % (row, row)
    texts, problems = texts_and_problems(batch(content, name="in.jsonl"))
    assert texts == {2: "a\u2028b", 5: "c"}
    assert list(problems) == [1, 4]
    assert says in problems[4]


def test_a_json_array_gives_its_items_with_their_lines(batch):
    content = json.dumps([{"text": "a"}, {"text": "b", "weight": float("nan")}], indent=2)
    texts, problems = texts_and_problems(batch(content, name="in.json"))
    assert (texts, list(problems)) == ({2: "a"}, [5])


def test_no_part_of_a_broken_json_array_becomes_a_task(batch):
    content = '[\n{"text": "a"},\n{"text": b},\n{"text": "c"}\n]\n'
    with pytest.raises(InvalidRequest, match=r"in\.json:3: not JSON"):
        batch(content, name="in.json").read()


def test_a_lone_array_is_one_task_for_a_workflow_that_takes_a_list(batch):
    assert inputs(batch("[1, 2]\n", list[int], name="in.jsonl")) == [[1, 2]]


def test_a_json_key_that_the_workflow_would_ignore_is_said(batch):
    file = batch('{"text": "a", "orderId": "A"}\n', name="in.jsonl")
    file.read()
    assert file.notes == ["Left out keys that the workflow does not take: orderId."]


@pytest.mark.parametrize(
    "content", ["Ticket ID,text\n7,a\n,b\n", '\n{"ticket_id": 7, "text": "a"}\n{"text": "b"}\n']
)
def test_a_key_column_is_taken_out_of_the_input(batch, content):
    first, second = batch(content, name="in.txt", option_columns={"key": "ticket_id"}).read()
    assert (first.input, first.options) == ({"text": "a"}, {"key": "7"})
    assert (second.line, second.problem) == (3, "'ticket_id' is empty; fill it in")


@pytest.mark.parametrize("input_type", [Ticket, dict])
def test_banking77_is_read_whole_and_unchanged(public_data, input_type):
    path = public_data / "banking77" / "test.csv"
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3080
    assert any("\n" in row["text"] for row in rows)
    expected = rows if input_type is dict else [{"text": row["text"]} for row in rows]
    assert inputs(BatchFile(path, TypeAdapter(input_type).json_schema())) == expected
