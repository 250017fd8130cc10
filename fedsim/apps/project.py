"""A Flower app's folder, read by Flower's own functions: its run config and its two halves."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from flwr.app import UserConfig
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict, get_project_config, parse_config_args
from flwr.serverapp import ServerApp
from flwr.supercore.object_ref import load_app

from fedsim.base.errors import InputError, suggest

Half = TypeVar("Half", ServerApp, ClientApp)

PAIR = re.compile(r"""\S+?=('[^']*'|"[^"]*"|\S+)""")
FORM = """Give KEY=VALUE pairs with text in quotes, as in 'lr=0.1 name="a"', or one .toml file."""


@dataclass(frozen=True)
class Project:
    server: ServerApp
    client: ClientApp
    run_config: UserConfig


def load(folder: Path, run_config: Sequence[str]) -> Project:
    """`run_config` has the text of each --run-config."""
    file = folder / "pyproject.toml"
    if not file.is_file():
        raise InputError(f"There is no {file}. Give the folder of a Flower app, which has one.")
    try:
        app = get_project_config(folder)["tool"]["flwr"]["app"]
    except ValueError as error:
        raise InputError(f"Correct {file}, which Flower can't read. {error}") from None
    defaults, overrides = flatten_dict(app.get("config")), _overrides(run_config)
    for key in overrides:
        if key not in defaults:
            raise InputError(
                f"--run-config sets {key}, which is not in the app's [tool.flwr.app.config]. "
                + suggest(key, defaults)
            )
    return Project(
        _half(ServerApp, app["components"], folder),
        _half(ClientApp, app["components"], folder),
        defaults | overrides,
    )


def _overrides(texts: Sequence[str]) -> UserConfig:
    for text in texts:
        # Flower would pass over whatever is not a pair.
        if not text.endswith(".toml") and PAIR.sub("", text).strip():
            raise InputError(f"--run-config {text!r} can't be read. {FORM}")
    try:
        return parse_config_args(list(texts))
    except OSError as error:
        raise InputError(f"--run-config {error.filename}: {error.strerror}. {FORM}") from None
    except Exception as error:  # Flower raises its command line's own errors too
        reason = str(error.__cause__ or error).rstrip(".")
        raise InputError(
            f"--run-config {' '.join(texts)!r} can't be read: {reason}. {FORM}"
        ) from None


def _half(kind: type[Half], components: dict[str, object], folder: Path) -> Half:
    key = kind.__name__.lower()
    if key not in components:
        raise InputError(f"The app has no {key}. Add one to its [tool.flwr.app.components].")
    entry = f'{key} = "{components[key]}"'
    try:
        found = load_app(str(components[key]), InputError, folder)
    except InputError:
        found = None
    except ModuleNotFoundError as error:
        raise InputError(
            f"The app's {entry} can't be imported: {error}. Correct the name, or install the "
            "app's dependencies beside fedsim."
        ) from None
    except Exception as error:
        traceback.print_exc()
        raise InputError(
            f"The app's {entry} raised {error!r} on import. Correct it where the traceback points."
        ) from None
    if not isinstance(found, kind):
        raise InputError(
            f"The app's {entry} names no {kind.__name__}. Give it as module:attribute in "
            "[tool.flwr.app.components]."
        )
    return found
