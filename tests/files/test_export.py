"""`tierline export`, as CSV and as a workbook."""

import csv
import io
import os
import zipfile
from datetime import date, datetime
from decimal import Decimal

import pytest
from openpyxl import Workbook, load_workbook

from tests.support import manual
from tests.support.books import Books, ask
from tests.support.ledgers import HOSTILE, fill_with_every_kind
from tierline.base.errors import Unavailable
from tierline.files.exports import focus, formats, workbook
from tierline.files.exports.ledger import Ledger
from tierline.files.exports.output import save_csv
from tierline.files.exports.workbook import make_cell
from tierline.reports.selection import Selection


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    with Books(shared_servers, tmp_path_factory.mktemp("books")) as books:
        fill_with_every_kind(books)
        books.sql("INSERT INTO tierline.exchange_rates VALUES ('2020-03-01', 'EUR', 0.9)")
        yield books


def as_csv(books, *flags):
    done = books.cli("export", "-o", "-", *flags)
    assert done.exit_code == 0, done.stderr
    return list(csv.DictReader(io.StringIO(done.stdout)))


def as_workbook(books, *flags):
    done = books.cli("export", "--format", "xlsx", "-o", "-", *flags)
    assert done.exit_code == 0, done.stderr
    return load_workbook(io.BytesIO(done.stdout_bytes))


def records(sheet):
    header, *rows = sheet.rows
    return [{name.value: cell for name, cell in zip(header, row, strict=True)} for row in rows]


def test_the_examples_in_the_docs(books):
    for command in manual.commands(*manual.blocks("finance/month-end", "sh", "Export")):
        assert books.cli(*command).exit_code == 0
    chargeback = (books.folder / "chargeback.csv").read_bytes()
    assert chargeback.startswith(
        b"\xef\xbb\xbfmonth,tenant,unpriced_charges,cost_usd,late_cost_usd\r\n"
        b"2020-03,acme,0,2.25,0\r\n2020-04,acme,0,0.1,0.1\r\n"
    )
    assert "Zoë".encode() in chargeback and "Zoë" not in (books.folder / "acme.csv").read_text()
    assert (books.folder / "march.focus.csv").read_text() == ",".join(focus.COLUMNS) + "\n"
    assert "Unit costs" not in load_workbook(books.folder / "march.xlsx").sheetnames


def test_csv_has_the_whole_cost_report_and_a_header_when_empty(books):
    rows, reported = as_csv(books), books.report()["rows"]
    assert list(rows[0]) == list(reported[0])
    assert [row["cost_usd"] for row in rows] == [row["cost_usd"] for row in reported]
    assert "'=HYPERLINK(\"x\");'=1+1" in [row["feature"] for row in rows]
    for flags in ("--of cost --currency EUR", "--of budgets --by month", "--of spend"):
        with_rows = ("--month", "2020-03") if "EUR" in flags else ()
        header = list(as_csv(books, *flags.split(), *with_rows)[0])
        for command in (("export", "-o", "-"), ("report", "--format", "csv")):
            empty = books.cli(*command, *flags.split(), "--month", "2001-01").stdout
            assert empty.strip().split(",") == header


def test_the_tiers_under_a_cost_leave_out_a_bills_difference_as_it_does(books):
    assert {row["model"]: row["cost_usd"] for row in books.report()["tiers"]}["gpt-4.1"] == "2.25"


def test_csv_of_charges_is_the_ledger(books):
    rows = as_csv(books, "--of", "charges")
    charges = books.sql("SELECT * FROM finance.charges ORDER BY charge_id")
    assert list(rows[0]) == [*charges[0], "policy_version"]
    costs = [Decimal(row["cost_usd"]) if row["cost_usd"] else None for row in rows]
    assert costs == [charge["cost_usd"] for charge in charges] and None in costs
    assert rows[0]["incurred_at"] == "2020-03-10T13:00:00+01:00"
    flags = ("--since", "2020-03-20", "--until", "2020-03-21", "--currency", "eur")
    march = as_csv(books, "--of", "charges", "--policy-version", rows[0]["policy_version"], *flags)
    assert [row["cost_eur"] for row in march] == ["2.25", "-0.225"]


def test_charges_come_from_a_cursor_on_one_snapshot(books):
    with books.database.snapshot() as snapshot:
        opened = Ledger(snapshot, Selection())
        books.outcome(books.value("SELECT id FROM tierline.tasks"), human_minutes=1)
        rows = opened.charges()
        last = books.sql("SELECT query FROM pg_stat_activity WHERE state = 'idle in transaction'")
        assert any(row["query"].startswith(("DECLARE", "FETCH")) for row in last)
        assert len(list(rows)) == opened.totals["charges"]


def test_the_workbook(books):
    book, total = as_workbook(books, "--of", "charges"), books.report()["total"]
    assert book.sheetnames == [
        *("Summary", "Unit costs", "Spend", "Rework", "Savings (estimate)", "Margin"),
        *("Chargeback", "Budgets", "Utilisation", "Closed months", "Charges"),
    ]
    summary = dict(book["Summary"].values)
    assert (summary["Time zone"], summary["Resolved"]) == ("Europe/Berlin", 4)
    assert sum(str(line).startswith("Unpriced charges") for line in summary) == 1
    assert any(str(line).startswith("The cheap tier loses money") for line in summary)

    sheet = book["Unit costs"]
    first, *rows, _, last = records(sheet)
    assert sheet.freeze_panes == "D2" and sheet.auto_filter.ref.endswith(str(len(rows) + 2))
    assert (first["Month"].value, first["Month"].number_format) == (datetime(2020, 3, 1), "yyyy-mm")
    assert (last["Rework rate"].value, last["Rework rate"].number_format) == (0.5, "0.0%")
    assert first["Rework rate, 95% high"].number_format == "0.0%"
    assert last["Cost per resolved task (USD)"].value == float(total["cost_per_resolved_usd"])

    *charges, _, last = records(book["Charges"])
    costs = {row["Cost (USD)"].value: row["Cost (USD)"].number_format for row in charges}
    assert None in costs and costs[0.00014].startswith('"$"#,##0.00000')
    ledger_usd = books.value("SELECT sum(cost_usd) FROM finance.chargeback")
    assert last["Cost (USD)"].value == pytest.approx(float(ledger_usd))
    assert summary["Chargeback: all that was posted (USD)"] == pytest.approx(float(ledger_usd))
    assert charges[0]["Incurred at"].value == datetime(2020, 3, 10, 13)
    assert HOSTILE in [row["Feature"].value for row in charges]
    assert not any(cell.data_type == "f" for sheet in book for row in sheet.rows for cell in row)


def test_sheets_agree_while_tasks_go_on(open_books, monkeypatch):
    books, build_report = open_books(), formats.build_report

    def after_another_task(*arguments):
        books.run(ask("hard"))
        return build_report(*arguments)

    books.run(ask("hard"))
    monkeypatch.setattr(formats, "build_report", after_another_task)
    book = as_workbook(books, "--of", "cost", "--of", "chargeback", "--of", "charges")
    totals = [records(sheet)[-1]["Cost (USD)"].value for sheet in book.worksheets[1:]]
    assert totals == [0.0028] * 3


def test_a_workbook_of_a_selection(books):
    book = as_workbook(books, "--month", "2020-03", "--tenant", "acme", "--currency", "EUR")
    summary = dict(book["Summary"].values)
    assert (summary["Tenant"], summary["Cost (EUR)"]) == ("acme", 4.725)
    assert "The utilisation report is left out: it has no tenant." in summary
    assert "Charges" not in book.sheetnames
    book = as_workbook(books, "--of", "spend", "--by", "quarter,model")
    assert book.sheetnames == ["Summary", "Spend"]
    assert next(book["Spend"].values)[:2] == ("Quarter", "Model")


def test_any_text_stays_text_and_no_amount_shows_as_zero():
    texts = ["=1+1", "#N/A", "007", "a\x00\x1b\uffffb", "\U0001f600" * 20000, "_x0041_"]
    book, file = Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet()
    sheet.append([make_cell(sheet, value) for value in [*texts, Decimal("4e-9"), date.min]])
    book.save(file)
    cells = next(load_workbook(file).active.rows)
    assert {cell.data_type for cell in cells[:6]} == {"s"} and cells[0].quotePrefix
    cut = "\U0001f600" * 16383 + "\u2026"
    assert [cell.value for cell in cells[:5]] == [*texts[:3], "a\ufffd\ufffd\ufffdb", cut]
    with zipfile.ZipFile(file) as parts:
        assert any(b"_x005F_x0041_" in parts.read(name) for name in parts.namelist())
    assert cells[6].number_format.startswith("#,##0.000000000;")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-o old.xlsx --of charges --of cost", "and a sheet holds 5; select less"),
        ("-o old.xlsx --by tennant", "did you mean 'tenant'?"),
        ("-o old.xlsx --format csv", "would not open as csv"),
        ("-o old.csv --of charges --currency EUR", "there is no EUR rate for 2020-04"),
        ("-o old.csv --of charges --by tenant", "leave out --by"),
        ("-o old.csv --of cost --of spend", "holds one table"),
        ("-o old.csv --format focus --of cost", "leave out --of"),
        ("-o old.csv --format focus --currency EUR", "leave out --currency"),
        ("-o old", "give --format"),
        ("-o absent/new.csv", "No such file or directory"),
        ("-o . --format csv", "Is a directory"),
    ],
)
def test_a_refused_export_leaves_the_old_file(books, monkeypatch, flags, said):
    monkeypatch.setattr(workbook, "MOST_ROWS", 5)
    for name in ("old.csv", "old.xlsx"):
        (books.folder / name).write_text("old")
    before = {path: path.read_bytes() for path in books.folder.iterdir()}
    done = books.cli("export", *flags.split())
    assert done.exit_code == 1 and said in done.stderr
    assert {path: path.read_bytes() for path in books.folder.iterdir()} == before


def test_losing_the_database_midway_leaves_the_old_file(books, tmp_path, monkeypatch):
    monkeypatch.setattr("tierline.db.queries._ROWS_PER_FETCH", 2)

    def rows(opened):
        charges = opened.charges()
        yield next(charges)
        books.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE state = 'idle in transaction' AND datname = current_database()"
        )
        yield from charges

    (file := tmp_path / "old.csv").write_text("old")
    with pytest.raises(Unavailable), books.database.snapshot() as snapshot:
        save_csv(file, ["charge_id"], rows(Ledger(snapshot, Selection())), for_excel=True)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"


def test_a_link_a_mode_and_a_pipe_are_kept(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    file.touch(0o600)
    link.symlink_to(file)
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (link, pipe):
            save_csv(path, ["a"], [{"a": 1}], for_excel=False)
        assert reader.read() == file.read_bytes() == b"a\r\n1\r\n"
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
