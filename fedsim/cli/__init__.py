"""The `fedsim` command, and its exit status."""

import gc
import os
import sys
from collections.abc import Sequence

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError, explained
from fedsim.cli.parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    terminal.accept_all_characters()
    gc.set_threshold(20_000)  # imports make many objects and no garbage, and collecting is slow
    try:
        with explained():
            arguments = parse(argv)
            arguments.command(arguments)
            sys.stdout.flush()
    except (InputError, RunError) as error:
        print(terminal.printable(f"Error: {error}", sys.stderr), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        pass
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # the flush at exit must not fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
