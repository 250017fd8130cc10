"""Time fedsim against its peers. The status is 1 if a run fails or two results disagree."""

import argparse
import importlib
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import machine
from benchmarks.bench import Bench, Failure

SECTIONS = (
    *("deployment", "secure", "pfl", "layers", "flower", "app"),
    *("em", "mixed", "private", "large", "ray", "csv", "sizes"),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="of each run (3)")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the harness")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(machine.describe())
    if options.small:
        print("\nThe sizes are cut down by --small, so these figures mean nothing.")
    names = options.sections or SECTIONS
    passed = [section(name, options.repeats, options.small) for name in names]
    return 0 if all(passed) else 1


def section(name: str, repeats: int, small: bool) -> bool:
    module, began = importlib.import_module(f"benchmarks.sections.{name}"), time.monotonic()
    print(f"\n## {name}\n", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        closing(Bench(Path(folder), repeats, small)) as bench,
    ):
        try:
            print(module.measure(bench), flush=True)
        except Failure as error:
            print(f"**FAILED.** {error}", flush=True)
            return False
    print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return True


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the workers are ended too
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
