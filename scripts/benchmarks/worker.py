"""A process that calls the functions it is sent, so that imports are paid for once."""

import importlib
import sys
from multiprocessing.connection import Connection


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    while True:
        try:
            job, arguments = connection.recv()
        except EOFError:
            return
        module, _, function = f"benchmarks.{job}".rpartition(".")
        connection.send(getattr(importlib.import_module(module), function)(*arguments))


if __name__ == "__main__":
    main()
