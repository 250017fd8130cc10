"""`fedsim flower`: a ServerApp in this thread, and its nodes one after another."""

import logging
import random
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar
from unittest.mock import patch

import numpy as np
from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict, get_project_config, parse_config_args
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.server import SimpleClientManager
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import strategy_utils
from flwr.supercore.object_ref import load_app
from flwr.supercore.task_identity import TaskIdentity

from fedsim.base.errors import InputError, RunError, suggest
from fedsim.protocol.channel import RUN_ID, LocalGrid

# -- A Flower app's folder, read by Flower's own functions: its run config and its two halves.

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


# -- Global random generators for the clients, apart from the server's.
#
# Flower runs the two in different processes. In one, a client that called `random.seed(0)` would
# make the server sample the same nodes in every round.


class _Global(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    reseed: Callable[[], object]  # from its own next draw, so that a seeded app repeats


class ClientGenerators:
    def __init__(self) -> None:
        self._states: dict[str, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        generators = _globals()
        servers = {name: generator.get() for name, generator in generators.items()}
        for name, generator in generators.items():
            if name in self._states:
                generator.set(self._states[name])
            else:
                generator.reseed()
        try:
            yield
        finally:
            for name, generator in generators.items():
                self._states[name] = generator.get()
                generator.set(servers[name])


def _globals() -> dict[str, _Global]:
    legacy = np.random
    found = {
        "python": _Global(random.getstate, random.setstate, lambda: random.seed(random.random())),
        "numpy": _Global(legacy.get_state, legacy.set_state, lambda: legacy.seed(_words())),
    }
    if torch := sys.modules.get("torch"):  # only an app that uses it pays for its import
        own = torch.default_generator
        found["torch"] = _Global(
            own.get_state, own.set_state, lambda: own.manual_seed(int(torch.randint(2**62, ())))
        )
    return found


def _words() -> np.ndarray:
    return np.random.randint(2**31, size=4)  # noqa: NPY002


# -- A node that answers with a ClientApp, and keeps its context as Flower's simulator does.


class AppNode:
    def __init__(self, app: ClientApp, context: Context, generators: ClientGenerators) -> None:
        self._app, self.context, self._generators = app, context, generators

    def handle(self, message: Message) -> Message:
        """The app gets copies and gives copies, which share only the arrays' immutable bytes."""
        context = deepcopy(self.context)
        try:
            with self._generators.in_use():
                reply = self._app(deepcopy(message), context)
        except (Exception, SystemExit) as error:
            return self._failure(message, ErrorCode.CLIENT_APP_RAISED_EXCEPTION, error)
        if context.run_config != self.context.run_config:
            fault = "The ClientApp changed context.run_config. Keep such values in context.state."
        elif not _answers(reply, message):
            fault = "The ClientApp gave no reply. Return Message(content, reply_to=message)."
        else:
            # Only now, so a failed message leaves the state as it was.
            self.context, reply = deepcopy(context), deepcopy(reply)
            return reply
        return self._failure(message, ErrorCode.UNKNOWN, ValueError(fault))

    def _failure(self, message: Message, code: int, error: BaseException) -> Message:
        partition = self.context.node_config["partition-id"]
        logging.getLogger("flwr").error(
            "The ClientApp failed on partition %s.", partition, exc_info=error
        )
        return Message(Error(code, f"{type(error).__name__}: {error}"), reply_to=message)


def _answers(reply: object, message: Message) -> bool:
    return (
        isinstance(reply, Message)
        and reply.metadata.reply_to_message_id == message.metadata.message_id
    )


# -- The Grid that a ServerApp gets. Unlike fedsim's own strategies, it may use it in any way.


class AppGrid(LocalGrid):
    """A message is answered as it is pushed, so it takes effect even if no one pulls the reply."""

    def __init__(self, nodes: list[AppNode]) -> None:
        super().__init__(nodes)
        TaskIdentity.node_id = SUPERLINK_NODE_ID  # the sender of the server's messages
        self._by_id = {node.context.node_id: node for node in nodes}
        self._replies: dict[str, Message] = {}
        # A legacy server sends from many threads, and clients share their modules' globals.
        self._turn = threading.Lock()
        self.answered = self.failed = 0

    def get_node_ids(self) -> Iterable[int]:
        return list(self._by_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            node = self._by_id.get(message.metadata.dst_node_id)
            if node is None:  # Flower drops it too
                logging.getLogger("flwr").error(
                    "A message was dropped, as there is no node %s. Use grid.get_node_ids().",
                    message.metadata.dst_node_id,
                )
                continue
            with self._turn:
                ids.append(self._identify(message))
                reply = self._replies[ids[-1]] = node.handle(message)
                self._identify(reply)
                self.answered += 1
                self.failed += reply.has_error()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = (self._replies.pop(message_id, None) for message_id in message_ids)
        return [reply for reply in replies if reply is not None]

    def _identify(self, message: Message) -> str:
        vars(message.metadata)["_message_id"] = str(next(self._serial))  # it has no setter
        return message.metadata.message_id


# -- Flower's strategies wait for missing nodes. None will ever join here, so a wait is an error.


@contextmanager
def refusing_to_wait(nodes: int) -> Iterator[None]:
    def refuse(*_: object) -> NoReturn:
        raise InputError(
            f"The app's strategy waits for more nodes than --nodes {nodes}. Raise that, or lower "
            "the strategy's minimum numbers of nodes."
        )

    def wait_for(manager: SimpleClientManager, num_clients: int, timeout: float = 86400) -> bool:
        if manager.num_available() < num_clients and timeout >= 86400:  # Flower's "for ever"
            refuse()
        return manager.num_available() >= num_clients

    with (
        patch.object(strategy_utils, "sleep", refuse),
        patch.object(SimpleClientManager, "wait_for", wait_for),
    ):
        yield


# -- Running the app.

LACKS = (
    "The app runs as it is, one node at a time and with no time limits. Unlike `fedsim run`, "
    "this has no batching of clients, adds no privacy, and can't be resumed."
)


def run_app(folder: Path, nodes: int, run_config: Sequence[str] = ()) -> None:
    if nodes < 1:
        raise InputError(f"--nodes {nodes} is not valid: it should be at least 1.")
    project = load(folder, run_config)
    print(LACKS, file=sys.stderr)
    grid = AppGrid(_nodes(project, nodes))
    try:
        with refusing_to_wait(nodes):
            project.server(grid, _context(project, SUPERLINK_NODE_ID, {}))
    except (InputError, BrokenPipeError):
        raise
    except Exception as error:
        traceback.print_exc()
        raise RunError(f"The ServerApp raised {error!r}. The traceback shows where.") from None
    # Flower's strategies go on whatever their nodes answer, and end as if all were well.
    failures = f"{grid.failed:,} of {grid.answered:,} replies were errors. See the log above."
    if grid.failed and grid.failed == grid.answered:
        raise RunError(failures)
    if grid.failed:
        print(f"Warning: {failures}", file=sys.stderr)


def _nodes(project: Project, count: int) -> list[AppNode]:
    generators, nodes = ClientGenerators(), []
    for partition in range(count):
        config: UserConfig = {"partition-id": partition, "num-partitions": count}
        context = _context(project, SUPERLINK_NODE_ID + 1 + partition, config)
        nodes.append(AppNode(project.client, context, generators))
    return nodes


def _context(project: Project, node_id: int, node_config: UserConfig) -> Context:
    return Context(RUN_ID, node_id, node_config, RecordDict(), dict(project.run_config))
