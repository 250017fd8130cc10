"""A table for a paper. It needs the booktabs package, and users' text stays text."""

import re

import pandas as pd

from fedsim.report.drawing import printable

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


def tabular(table: pd.DataFrame) -> str:
    header, *rows = (
        " & ".join(MINUS.sub("−", printable(str(cell))).translate(SPELLED) for cell in row) + r" \\"
        for row in (table.columns, *table.itertuples(index=False))
    )
    numeric = (table[name].astype(str).str.match(r"[+-]?\d").any() for name in table.columns[1:])
    begin = rf"\begin{{tabular}}{{l{''.join('r' if each else 'l' for each in numeric)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, ""])
