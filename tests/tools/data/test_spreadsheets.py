"""A workbook gives the rows of the sheet that was meant, with each cell as it was typed."""

import datetime
import zipfile

import openpyxl
import pytest

from autoprec import AutoPrecError
from autoprec.tools.data.examples import read_examples
from autoprec.tools.inspection.text import sample_texts
from autoprec.tools.recipe.tasks import TASKS

HEADER = ["question", "answer"]


def workbook(formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    for cell, number_format in (formats or {}).items():
        book.worksheets[0][cell].number_format = number_format
    book.save("rows.xlsx")


def edit_sheet(old, new):
    """For what other programs write, and openpyxl does not."""
    with zipfile.ZipFile("rows.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    edited = {name: content.replace(old, new, 1) for name, content in parts.items()}
    assert edited != parts
    with zipfile.ZipFile("rows.xlsx", "w") as archive:
        for name, content in edited.items():
            archive.writestr(name, content)


def answers(**options):
    return [example["target"] for example in read_examples("rows.xlsx", TASKS["causal_lm"].layouts, **options)]


def test_cells_are_read_as_they_were_typed():
    cells = [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (1.2345, "0.00", "1.2345"),
        (0.07, "0%", "7%"),
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (0, "General", "0"),
        (True, "General", "TRUE"),
        (datetime.datetime(2026, 12, 25), "dd/mm/yyyy", "2026-12-25"),
        ("NA", "General", "NA"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
    ]
    formats = {f"B{row}": cell[1] for row, cell in enumerate(cells, start=2)}
    workbook(formats, rows=[HEADER, *(["q", cell[0]] for cell in cells)])
    assert answers() == [cell[2] for cell in cells]


def test_a_title_a_margin_remarks_and_a_wrong_size_cost_no_row(capsys):
    workbook(rows=[["My examples"], [], [None, *HEADER], [None, "q", "a", None, "check this"], [], [None, "q", "b"]])
    edit_sheet(b'ref="A1:E6"', b'ref="A1"')
    assert answers() == ["a", "b"]
    assert "the header is row 3" in capsys.readouterr().err


def test_a_formula_gives_its_saved_result_and_an_error_is_missing(capsys):
    workbook(rows=[HEADER, ["q", "a"], ["q", "=1+1"], ["q", "=2+2"], ["q", "#N/A"]])
    edit_sheet(b"<f>1+1</f>", b"<v>2</v><f>1+1</f>")
    assert answers() == ["a", "2"]
    said = capsys.readouterr().err
    assert "cell B3: read the saved results of 2 formulas" in said
    assert "skipped 2 rows with an empty or null field: row 4, row 5" in said


def test_the_sheet_is_chosen_by_its_columns_or_its_name():
    workbook(notes=[["Read me"]], hidden=[HEADER, ["q", "old"]], rows=[HEADER, ["q", "a"]])
    assert answers() == ["a"]
    workbook(Test=[HEADER, ["q", "held"]], Train=[HEADER, ["q", "a"]])
    assert (answers(), answers(splits=["validation", "test"])) == (["a"], ["held"])
    workbook(March=[HEADER, ["q", "a"]], April=[HEADER, ["q", "b"]])
    with pytest.raises(AutoPrecError, match=r"sheets 'March', 'April'.*data\.split=NAME"):
        answers()
    assert answers(splits=["April"]) == ["b"]


def test_a_sheet_without_the_columns_names_its_own_and_the_doctor_takes_them():
    workbook(rows=[["id", "body"], [1, "Some words"]])
    with pytest.raises(AutoPrecError, match="Its columns are 'id', 'body'"):
        answers()
    assert sample_texts("rows.xlsx") == [("Some words", "")]
