import csv
import io

from vrec_platform.comparison import Estimate
from vrec_platform.report.sheets import Sheet

SHEET = Sheet(
    "name",
    "Title",
    ["Name", "ndcg_at_10"],
    [["=1+1, 50% & \\x_{y}", Estimate(0.25, -0.125, 0.5)], ["[b]", None]],
)


def test_csv_has_numbers_at_full_precision_and_no_formulas():
    assert list(csv.reader(io.StringIO(SHEET.csv()))) == [
        ["Name", "ndcg_at_10", "ndcg_at_10 low", "ndcg_at_10 high", "ndcg_at_10 spread"],
        ["'=1+1, 50% & \\x_{y}", "0.25", "-0.125", "0.5", ""],
        ["[b]", "", "", "", ""],
    ]


def test_latex_has_no_commands_from_names():
    assert SHEET.latex().splitlines()[2:6] == [
        r"Name & ndcg\_at\_10 \\",
        r"\midrule",
        r"=1+1, 50\% \& \textbackslash{}x\_\{y\} & 0.2500 {[}-0.1250, 0.5000{]} \\",
        r"{[}b{]} &  \\",
    ]
