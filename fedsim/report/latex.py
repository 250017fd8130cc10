"""A comparison's table for a paper. It needs the booktabs package, and users' text stays text."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from fedsim.report.drawing import printable
from fedsim.report.table import ASIDES, ComparisonTable

MINUS = re.compile(r"(?<!\S)-(?=\d)")
SPELLED = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # \\ would take them as its own
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
        "±": r"$\pm$",
        "−": "$-$",
        "ε": r"$\varepsilon$",
        "δ": r"$\delta$",
    }
)
CAPITALS = re.compile(r"\b(mse|rmse|mae|auc|f1)\b")


def for_a_paper(table: ComparisonTable) -> str:
    """The scores line up at their points, and the best of each contest is bold."""
    name, shown = table.metric.name, table.shown()
    numbers = table.numbers()
    means, spreads = numbers[name], numbers["std"]
    sizes = means.abs()[means.abs() > 0]
    if len(sizes) and sizes.min() > 1e-4 and sizes.max() < 1e6:
        form = f"{{:,.{max(0, 2 - int(np.floor(np.log10(sizes.min()))))}f}}".format
        scores = means.map(form)
        if spreads.max() > 1e-12:
            scores += (" ± " + spreads.map(form)).where(spreads.notna(), "")
        shown[name] = scores.where(means.notna() & (numbers["status"] == ""), shown[name])
    best = shown.index[shown.get("difference", shown[name]) == "best"]
    bold = [(row, shown.columns.get_loc(name)) for row in best]
    printed = shown.drop(columns=ASIDES, errors="ignore")  # a page has no room for them
    printed = printed.rename(columns=_heading)
    lines = [table.title, *table.notes()]
    return "".join(f"% {' '.join(line.split())}\n" for line in lines) + tabular(printed, bold)


def tabular(table: pd.DataFrame, bold: Collection[tuple[int, int]] = ()) -> str:
    def cell(value: object, row: int, column: int) -> str:
        text = MINUS.sub("−", printable(str(value))).translate(SPELLED)
        return rf"\textbf{{{text}}}" if (row, column) in bold else text

    header, *rows = (
        " & ".join(cell(value, row, column) for column, value in enumerate(values)) + r" \\"
        for row, values in enumerate((table.columns, *table.itertuples(index=False)), -1)
    )
    numeric = (
        column.astype(str).str.match(r"[+-]?\d").any() for _, column in table.iloc[:, 1:].items()
    )
    begin = rf"\begin{{tabular}}{{l{''.join('r' if each else 'l' for each in numeric)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, ""])


def _heading(name: str) -> str:
    words = re.sub(r"[._]", " ", re.sub(r"^(strategy|result|metrics)\.", "", name))
    words = CAPITALS.sub(lambda found: found[0].upper(), words)
    return words if words == "ε" else words[:1].upper() + words[1:]
