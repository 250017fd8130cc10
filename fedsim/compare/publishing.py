"""A comparison's results: on the terminal, as tables and as a page."""

from pathlib import Path

import pandas as pd

from fedsim.base import console, files
from fedsim.report.table import ComparisonTable

MOST_PRINTED = 12  # clients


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
    console.show_table(table.title, table.shown(), most_rows=None)
    if len(table.by_site) == 1 and len((sites := table.by_site[0]).rows) <= MOST_PRINTED:
        console.show_table(f"{table.metric.name} by client", sites.shown())
        if (shares := sites.shown_shares()) is not None:
            console.show_table(
                f"The share of {table.second_class}, and each method's guess", shares
            )
    for note in table.notes():
        console.say(note, stderr=False)
    for message in table.warnings():
        console.warn(message)
