"""A comparison's results: on the terminal, as tables and as a page."""

import shutil
import sys
from pathlib import Path

import pandas as pd

from fedsim.base import console, files
from fedsim.report.table import ComparisonTable

MOST_PRINTED = 12  # clients
ASIDES = ("Brier", "worst tenth", "sent", "time", "chosen")


def publish(table: ComparisonTable, folder: Path) -> None:
    from fedsim.report import latex, page  # they need Matplotlib, which is slow to load

    saved = {
        "table.csv": files.to_csv(table.numbers()),
        "table.tex": latex.tabular(table.shown().drop(columns=["time", "sent"], errors="ignore")),
    }
    if by_site := [each.numbers().assign(case=each.case) for each in table.by_site]:
        saved["by_client.csv"] = files.to_csv(pd.concat(by_site))
    for name, text in saved.items():
        files.write_text(folder / name, text)
    _print(table)
    page.write(table, folder / "report.html")
    console.say(f"\nSaved {folder / 'report.html'}, with {', '.join(saved)}", stderr=False)


def _print(table: ComparisonTable) -> None:
    console.say("")
    for verdict in table.verdicts():
        console.say(f"{verdict}\n", "bold", stderr=False)
    shown = table.shown()
    width = sum(max(len(name), shown[name].astype(str).str.len().max()) + 2 for name in shown)
    if sys.stdout.isatty() and width > shutil.get_terminal_size().columns:  # it would break words
        keys, asides = (
            shown.columns[: shown.columns.get_loc(table.metric.name)],
            shown.filter(ASIDES),
        )
        console.show_table(table.title, shown.drop(columns=asides.columns), most_rows=None)
        console.show_table("More about each", shown[keys].join(asides), most_rows=None)
    else:
        console.show_table(table.title, shown, most_rows=None)
    if len(table.by_site) == 1 and len((sites := table.by_site[0]).rows) <= MOST_PRINTED:
        _print_upright(
            f"{table.metric.name} by client, where a small lead may be luck", sites.shown()
        )
        if (shares := sites.shown_shares()) is not None:
            _print_upright(f"The share of {sites.outcome}, observed and predicted", shares)
    for note in table.notes():
        console.say(note, stderr=False)
    for message in table.warnings():
        console.warn(message)


def _print_upright(title: str, by_client: pd.DataFrame) -> None:
    """The longer side goes down, as a terminal is narrow."""
    if len(by_client.columns) > len(by_client) + 1:
        by_client = by_client.iloc[:, 1:].set_axis(by_client.iloc[:, 0]).T.astype(str)
        by_client = by_client.reset_index(names="", allow_duplicates=True)
    console.show_table(title, by_client)
