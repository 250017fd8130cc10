"""python -m scripts.against_r [DRAWS] [--store]: random formulas and tables, fitted here and by R.

It needs R with jsonlite, lme4 and survival. --store keeps R's fits for the tests.
"""

import argparse
import contextlib
import io
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import fedsim
from tests.support.formula_draws import Draw, differences, draw

STORED = Path(__file__).parents[1] / "tests" / "strategies" / "fits_of_r.json"


def fits_of_r(draws: list[Draw], folder: Path) -> list[dict[str, Any]]:
    listing = []
    for seed, each in enumerate(draws):
        each.table.to_csv(folder / f"{seed}.csv", index=False)
        listing.append({"file": f"{seed}.csv", "kind": each.kind, "formula": each.formula})
    (folder / "draws.json").write_text(json.dumps(listing))
    subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), folder], check=True)
    return json.loads((folder / "fits.json").read_text())


def compared(each: Draw, expected: dict[str, Any], out: Path) -> list[str]:
    """The differences, followed by what either program warned of."""
    if "error" in expected:
        return [f"R refuses: {expected['error']}"]
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run = each.fit(out)
    except fedsim.InputError as error:
        return [f"fedsim refuses: {error}"]
    if not (found := differences(run, expected)):
        return []
    gain = run.summary["result"]["log_likelihood"] - expected["log_likelihood"]
    return [
        *found,
        f"fedsim's log-likelihood less R's: {gain:.2g}",
        *(f"R warns: {warning}" for warning in expected.get("warnings", [])),
        *(f"fedsim warns: {warning}" for warning in run.summary["warnings"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draws", type=int, nargs="?", default=1000)
    parser.add_argument("--store", action="store_true")
    arguments = parser.parse_args()
    draws, agreed = list(map(draw, range(arguments.draws))), 0
    with tempfile.TemporaryDirectory() as name:
        fits = fits_of_r(draws, Path(name))
        for seed, (each, expected) in enumerate(zip(draws, fits, strict=True)):
            if found := compared(each, expected, Path(name) / f"run{seed}"):
                print(f"{seed} ({each.kind}): {each.formula}", *found, sep="\n    ", flush=True)
            agreed += not found
    print(f"{agreed} of {len(draws)} draws agree with R.")
    if arguments.store:
        STORED.write_text("[\n" + ",\n".join(map(json.dumps, fits)) + "\n]\n")


if __name__ == "__main__":
    main()
