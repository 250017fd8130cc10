"""Flower's Control and Runtime APIs. A deployment uses no other private part of Flower.

Flower runs with `--isolation process`, and we take the place of the processes that it would start
for each run and each message. So the app that is submitted is only a stub, and is never loaded.
"""

import hashlib
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives import serialization
from flwr.app import ConfigRecord, Message, MessageType, Metadata, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SubStatus
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto, run_from_proto
from flwr.proto import control_pb2, fab_pb2, recorddict_pb2, runtime_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.retry import RetryInvoker, exponential
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime import run_clientapp

Unreachable = httpx.HTTPError
HEARTBEAT_SECONDS = 10
RETRY_SECONDS = 5
PIECE = 2**22  # bytes
STUB = b"""\
[project]
name = "fedsim"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedsim"
[tool.flwr.app.components]
serverapp = "stub:app"
clientapp = "stub:app"
"""


def hasten_pulls() -> None:
    """Flower waits a second if a message is announced but not yet whole. We often look so soon."""
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        sooner = {"initial_backoff": 0.03, "backoff_cap": 1, "max_tries_per_object": None}
        pull.__kwdefaults__ = (pull.__kwdefaults__ or {}) | sooner


class Link:
    """A run on the SuperLink, seen from its host."""

    def __init__(self, grid: HttpGrid, task: Any) -> None:
        self._grid, self._task = grid, task

    def online(self) -> dict[str, tuple[int, str]]:
        """By the name that a node's key is registered under: its id, and since when it is there."""
        return {n.name: (n.node_id, n.last_activated_at) for n in self._grid.get_nodes()}

    def push(self, node: int, content: RecordDict, seconds: float) -> str:
        metadata = Metadata(
            run_id=self._task.run.run_id,
            message_id="",
            src_node_id=self._task.context.node_id,
            dst_node_id=node,
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=seconds,
            message_type=MessageType.TRAIN,
            src_task_id=self._task.task_id,
        )
        message = Message(content=_packed(content), metadata=metadata)  # type: ignore[call-overload]
        return next(iter(self._grid.push_messages([message])), "")

    def pull(self, message_id: str) -> Message | None:
        reply = next(iter(self._grid.pull_messages([message_id])), None)
        if reply is not None and reply.has_content():
            reply.content = _unpacked(reply.content)
        return reply


class Control:
    """The SuperLink's routes that the gateway keeps from the sites."""

    def __init__(self, port: int, authority: Path, secret: Path) -> None:
        bypass_proxies()
        hasten_pulls()
        self._address, self._authority, self._secret = f"127.0.0.1:{port}", authority, secret
        self._verify = ssl.create_default_context(cafile=authority)
        self._client = ControlHttpClient(f"https://{self._address}", verify=self._verify)

    def close(self) -> None:
        self._client.close()

    def registered(self) -> list[str]:
        return [
            node.name for node in self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        ]

    def register(self, name: str, public_key: bytes) -> None:
        pem = serialization.load_ssh_public_key(public_key).public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=pem, name=name))

    @contextmanager
    def submitted(self) -> Iterator[Link]:
        """All our runs look alike to Flower, so it is no matter if two take each other's task."""
        app = build_fab_from_files({"pyproject.toml": STUB, "stub.py": b"app = None\n"})[0]
        fab = fab_pb2.Fab(hash_str=hashlib.sha256(app).hexdigest(), content=app)
        self._client.StartRun(control_pb2.StartRunRequest(fab=fab))
        url = f"https://{self._address}"
        with _executor(url, self._secret, self._verify) as executor:
            token = _acquire(executor, TaskType.SERVER_APP)
        if not token:
            raise Unreachable("Something else took the run. Is a flower-superexec running?")
        grid = HttpGrid(self._address, False, self._authority.read_bytes(), token=token)
        # Flower's own would try for ever.
        grid._retry_invoker = RetryInvoker(exponential, httpx.TransportError, None, RETRY_SECONDS)
        with grid._runtime_client as client, _task(client):
            task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
            grid.set_run(run_from_proto(task.run))
            yield Link(grid, task)


class Inbox:
    """The messages that a SuperNode on this machine has received."""

    def __init__(self, port: int, secret: Path) -> None:
        bypass_proxies()
        hasten_pulls()
        self._url = f"http://127.0.0.1:{port}"
        # No TLS on loopback, but an empty context saves loading the system's certificates.
        self._verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._executor = _executor(self._url, secret, self._verify)

    def close(self) -> None:
        self._executor.close()

    def serve(self, answer: Callable[[Message], Message]) -> bool:
        """Answer a message, if one is waiting."""
        try:
            token = _acquire(self._executor, TaskType.CLIENT_APP)
        except httpx.TransportError:  # it is still starting
            return False
        if token:
            interceptors = [RuntimeTokenHttpInterceptor(token)]
            client = RuntimeHttpClient(self._url, interceptors=interceptors, verify=self._verify)
            with client, _task(client):
                message, context, _, _ = run_clientapp.pull_task_input(client)
                message.content = _unpacked(message.content)
                reply = answer(message)
                if reply.has_content():
                    reply.content = _packed(reply.content)
                run_clientapp.push_message(client, reply, context)
        return bool(token)


def bypass_proxies() -> None:
    """For loopback, in this process and its children. A site may need its proxy for the rest."""
    for name in ("no_proxy", "NO_PROXY"):
        hosts = os.environ.get(name, os.environ.get(name.swapcase(), "")).split(",")
        os.environ[name] = ",".join(dict.fromkeys(filter(None, [*hosts, "127.0.0.1"])))


def _packed(content: RecordDict) -> RecordDict:
    """In as few records as may be: Flower makes an HTTP request for each, and two for an array."""
    data = recorddict_to_proto(content).SerializeToString()
    pieces = (data[first : first + PIECE] for first in range(0, len(data), PIECE))
    return RecordDict({str(i): ConfigRecord({"piece": piece}) for i, piece in enumerate(pieces)})


def _unpacked(content: RecordDict) -> RecordDict:
    pieces: list[Any] = [content[str(number)]["piece"] for number in range(len(content))]
    return recorddict_from_proto(recorddict_pb2.RecordDict.FromString(b"".join(pieces)))


def _executor(url: str, secret: Path, verify: ssl.SSLContext) -> RuntimeHttpClient:
    signer = SuperExecAuthHttpInterceptor(
        master_secret=secret.read_bytes(), protected_methods={"/flwr.proto.Runtime/AcquireTask"}
    )
    return RuntimeHttpClient(url, interceptors=[signer], verify=verify)


def _acquire(executor: RuntimeHttpClient, kind: TaskType) -> str:
    return executor.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[kind])).token


@contextmanager
def _task(client: RuntimeHttpClient) -> Iterator[None]:
    """Keeps a task alive, and tells Flower how it ended."""
    done, status = threading.Event(), SubStatus.FAILED

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(Unreachable, RuntimeError):
                client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
        status = SubStatus.COMPLETED
    finally:
        done.set()
        with suppress(Unreachable):
            client.PushTaskOutput(runtime_pb2.PushTaskOutputRequest(sub_status=status))
