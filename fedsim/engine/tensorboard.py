"""A copy of metrics.jsonl for TensorBoard."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any

from fedsim.base.errors import InputError
from fedsim.engine.folder import RunFolder


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError(
            'tensorboard=true needs the extra. In the clone: pip install ".[tensorboard]"'
        )


@contextmanager
def tensorboard_writer(
    folder: RunFolder, kept_bytes: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function to call with each line. A resume starts again from the lines it keeps."""
    from tensorboard.summary import Writer

    shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
    with closing(Writer(str(folder.path / "tensorboard"))) as writer:

        def write(line: dict[str, Any]) -> None:
            for name, value in line.items():
                if name != "round" and isinstance(value, int | float):
                    writer.add_scalar(name, value, line["round"])

        for text in folder.metrics.read_bytes()[:kept_bytes].splitlines() if kept_bytes else ():
            write(json.loads(text))
        yield write
