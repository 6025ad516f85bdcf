"""Tables of results, and their forms as CSV and LaTeX."""

import csv
import io
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from vrec_platform.comparison import Comparison, Estimate

type Cell = str | int | float | Estimate | None

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
    | {"±": r"$\pm$", "α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$"}
)


@dataclass(frozen=True)
class Sheet:
    name: str  # of its files
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def texts(self) -> list[list[str]]:
        return [[cell_text(cell) for cell in row] for row in self.rows]

    def csv(self) -> str:
        """Full precision, with an estimate's parts in columns of their own."""
        split = [
            any(isinstance(row[column], Estimate) for row in self.rows) for column in range(len(self.header))
        ]
        lines: list[list[object]] = [[]]
        for name, is_split in zip(self.header, split, strict=True):
            lines[0] += [name, f"{name} low", f"{name} high", f"{name} spread"] if is_split else [name]
        for row in self.rows:
            lines.append([])
            for cell, is_split in zip(row, split, strict=True):
                lines[-1] += astuple(cell) if isinstance(cell, Estimate) else [cell, *[None] * 3 * is_split]
        output = io.StringIO()
        csv.writer(output).writerows([map(_inert, line) for line in lines])
        return output.getvalue()

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        header, *rows = [
            " & ".join(text.translate(_LATEX) for text in row) + r" \\"
            for row in (self.header, *self.texts())
        ]
        opening = rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
        return "\n".join(
            [opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
        )


def cell_text(cell: object) -> str:
    if isinstance(cell, Estimate):
        spread = "" if cell.spread is None else f" ± {cell.spread:.4f}"
        return f"{cell.value:.4f}{spread} [{cell.low:.4f}, {cell.high:.4f}]"
    if isinstance(cell, float):
        return (
            f"{cell:.4f}"
            if not cell or 0.001 <= abs(cell) < 100
            else f"{cell:.0f}"
            if abs(cell) >= 100
            else f"{cell:.1e}"
        )
    return "" if cell is None else str(cell)


def comparison_sheets(comparison: Comparison) -> list[Sheet]:
    split, metrics = comparison.split, list(comparison.groups[0].estimates)
    rows: list[list[Cell]] = [
        [group.name, len(group.run_ids), *group.estimates.values()] for group in comparison.groups
    ]
    note = f"Mean ± standard deviation over seeds. {comparison.method}"
    sheets = [
        Sheet(f"{split}_results", f"Results on {split}", ["Configuration", "Seeds", *metrics], rows, note)
    ]
    if comparison.differences:
        header = ["Configuration", "Metric", "Difference", f"p by {comparison.unit}", "p, Holm", "p by seed"]
        changes: list[list[Cell]] = [
            [d.name, d.metric, d.change, d.p, d.p_holm, d.p_seeds] for d in comparison.differences
        ]
        title = f"Differences from {comparison.differences[0].baseline} on {split}"
        sheets.append(
            Sheet(f"{split}_differences", title, header, changes, "Holm's correction covers this table.")
        )
    return sheets


def _inert(cell: object) -> object:
    """A spreadsheet would run text that opens like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
