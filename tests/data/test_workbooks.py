import datetime

import openpyxl
import pytest

from rlhf.data.columns import Table
from rlhf.errors import InputError
from rlhf.recipe.data import EvalSet, ReadSettings

HEADER = ["Question", "Answer"]


def save(folder, change=lambda sheet: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        change(sheet)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def answers(path, settings=None):
    return [row.get("Answer") for _, row in Table.read(path, settings).rows]


def test_cells_become_the_text_that_excel_shows(tmp_path):
    def formats(sheet):
        sheet["B2"].number_format, sheet["B3"].number_format = "000", "0%"
        sheet["B10"].number_format = "h:mm"

    values = [7, 0.07, 7.0, 0.1 + 0.2, "007", True, 0, datetime.date(2024, 1, 2), datetime.time(4, 30), None]
    path = save(tmp_path, formats, a=[HEADER, *(["q", each] for each in values)])
    assert answers(path) == ["007", "7%", "7", "0.3", "007", "TRUE", "0", "2024-01-02", "4:30", None]
    assert "2 dates or times" in Table.read(path).notes[0]


def test_a_title_blank_rows_and_merged_cells(tmp_path):
    rows = [["Sums"], [], [None, *HEADER], [None, "a", "1"], [None, "b"], [], [None, "c", "2"]]
    table = Table.read(save(tmp_path, lambda sheet: sheet.merge_cells("C4:C5"), a=rows))
    assert [(origin, row["Question"], row["Answer"]) for origin, row in table.rows] == [
        ("a.xlsx row 4", "a", "1"),
        ("a.xlsx row 5", "b", "1"),
        ("a.xlsx row 7", "c", "2"),
    ]


def test_the_sheet_is_the_one_with_a_table_or_else_must_be_named(tmp_path):
    one, two = [HEADER, ["q", 1]], [HEADER, ["q", 2]]
    assert answers(save(tmp_path, notes=[["Read me"]], empty=[], data=one)) == ["1"]
    path = save(tmp_path, test=two, train=one)
    assert (answers(path), answers(path, EvalSet(path="a"))) == (["1"], ["2"])
    path = save(tmp_path, May=one, June=two)
    assert answers(path, ReadSettings(split="June")) == ["2"]
    with pytest.raises(InputError, match=r"has the sheets May, June\. Choose one with 'split'"):
        answers(path)


@pytest.mark.parametrize(("value", "message"), [("=1+1", "never computed"), ("#DIV/0!", "the error #DIV/0!")])
def test_a_cell_without_a_value_is_named(tmp_path, value, message):
    with pytest.raises(InputError, match=f"cell B2 holds .*{message}"):
        answers(save(tmp_path, a=[HEADER, ["q", value]]))
