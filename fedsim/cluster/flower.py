"""Flower's SuperLink as a relay of bytes. A deployment uses no other private part of Flower.

Its Control API starts a stub of a run, which is never loaded. An analyst then speaks to its Runtime
API, and each node to its Fleet API, so nothing ever fetches a bundle of code. A small message
travels whole. A large one is announced, and follows in pieces, each of which is retried by itself.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.common import serde
from flwr.common.constant import SUPERLINK_NODE_ID, SubStatus
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.proto.recorddict_pb2 import ConfigRecordValue
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsim.base.errors import InputError

Unreachable = httpx.HTTPError
Retry = Callable[[Callable[[Any], Any], Any], Any]  # makes a call, again while the network fails

HEARTBEAT_SECONDS = 10  # the least that Flower allows
PIECE = 2**20  # bytes
MOST_PULLED = 32  # replies in one call
CLOCK_SECONDS = 300  # by which an analyst's clock may be behind the server's
# As `flower-superlink`, but with fewer collections of garbage, each of which stalls all requests.
SUPERLINK = """\
import gc
gc.set_threshold(50_000)
from flwr.superlink.cli import flower_superlink
gc.freeze()
flower_superlink()
"""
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


class _Over:
    """For Flower's clients, which would each make a connection of their own, in their own way."""

    def __init__(self, http: httpx.Client, *interceptors: Any) -> None:
        self._base_url, self._client = str(http.base_url).rstrip("/"), http
        self._interceptors, self._retry_invoker = interceptors, None


_Control, _Runtime, _Fleet = (
    type(kind.__name__, (_Over, kind), {})
    for kind in (ControlHttpClient, RuntimeHttpClient, FleetHttpClient)
)


# -- What a message says, as bytes.


def to_bytes(said: RecordDict | Error) -> bytes:
    if isinstance(said, Error):
        return message_pb2.Message(error=serde.error_to_proto(said)).SerializeToString()
    return message_pb2.Message(content=serde.recorddict_to_proto(said)).SerializeToString()


def from_bytes(data: bytes) -> RecordDict | Error:
    message = message_pb2.Message.FromString(data)
    if message.HasField("error"):
        return serde.error_from_proto(message.error)
    return serde.recorddict_from_proto(message.content)


def as_message(content: RecordDict) -> Message:
    """At a node, where no Message can be made until the process has an identity."""
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    return Message(content, 1, MessageType.TRAIN)


# -- Bytes, as a message and its pieces.


class Parcel:
    """On its way out."""

    def __init__(self, data: bytes, **metadata: Any) -> None:
        self.id, self.size = secrets.token_hex(32), len(data)
        starts = range(0, len(data), PIECE) if len(data) > PIECE else ()
        pieces = (ConfigRecord({"piece": data[at : at + PIECE]}).deflate() for at in starts)
        self.pieces = {hashlib.sha256(piece).hexdigest(): piece for piece in pieces}
        self.message = message_pb2.Message(
            metadata=message_pb2.Metadata(
                message_id=self.id, message_type=MessageType.TRAIN, **metadata
            )
        )
        whole = ConfigRecordValue(bytes=b"" if self.pieces else data)
        self.message.content.items.add(key="whole").config_record.items.add(key="data", value=whole)
        children = [message_pb2.ObjectTree(object_id=name) for name in self.pieces]
        self.tree = message_pb2.ObjectTree(object_id=self.id, children=children)

    def upload(self, client: Any, node: int, session: str, retry: Retry) -> None:
        whose: dict[str, Any] = {"node": Node(node_id=node), "run_id": self.message.metadata.run_id}
        for name, piece in self.pieces.items():
            request = message_pb2.PushObjectRequest(
                **whose, session_id=session, object_id=name, object_content=piece
            )
            retry(client.PushObject, request)


class Lost(Exception):
    """The relay no longer has the rest of a message."""


@dataclass
class Delivery:
    """On its way in."""

    message: Any
    tree: Any
    _pieces: list[bytes] = field(default_factory=list)

    def download(self, client: Any, node: int, retry: Retry) -> bytes | None:
        """None while the sender is still uploading."""
        whose = {"node": Node(node_id=node), "run_id": self.message.metadata.run_id}
        if not self.tree.children:
            records = (item.config_record for item in self.message.content.items)
            return b"".join(item.value.bytes for record in records for item in record.items)
        for child in self.tree.children[len(self._pieces) :]:
            request = message_pb2.PullObjectRequest(**whose, object_id=child.object_id)
            found = retry(client.PullObject, request)
            if not found.object_found:
                raise Lost
            if not found.object_available:
                return None
            try:
                self._pieces.append(bytes(ConfigRecord.inflate(found.object_content)["piece"]))  # type: ignore[arg-type]
            except (ValueError, KeyError, TypeError):
                raise Lost from None
        done = message_pb2.ConfirmMessageReceivedRequest(
            **whose, message_object_id=self.tree.object_id
        )
        retry(client.ConfirmMessageReceived, done)
        return b"".join(self._pieces)


# -- The server's side.


class Control:
    """The SuperLink's routes that the gateway keeps from everyone."""

    def __init__(self, http: httpx.Client, secret: bytes) -> None:
        signer = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._http, self._client, self._executor = http, _Control(http), _Runtime(http, signer)
        self._registered: dict[tuple[str, str], int] = {}

    def answers(self) -> bool:
        try:
            self._client.ListNodes(control_pb2.ListNodesRequest())
        except Unreachable:
            return False
        return True

    def register(self, logins: dict[str, str]) -> None:
        """Just these sites, by name."""
        for gone in self._registered.keys() - logins.items():
            node = self._registered.pop(gone)
            self._client.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node))
        for name, login in logins.items() - self._registered.keys():
            key = _pem(serialization.load_ssh_public_key(login.encode()))
            request = control_pb2.RegisterNodeRequest(public_key=key, name=name)
            self._registered[name, login] = self._client.RegisterNode(request).node_id

    def start_run(self) -> dict[str, Any]:
        """A ticket. All our runs look alike, so it is no matter if two take each other's task."""
        from flwr.cli.build import build_fab_from_files  # it is slow to load

        app = build_fab_from_files({"pyproject.toml": STUB, "stub.py": b"app = None\n"})[0]
        fab = fab_pb2.Fab(hash_str=hashlib.sha256(app).hexdigest(), content=app)
        self._client.StartRun(control_pb2.StartRunRequest(fab=fab))
        wish = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        if not (token := self._executor.AcquireTask(wish).token):
            raise Unreachable("Something else took the run. Is a flower-superexec running?")
        client = _Runtime(self._http, RuntimeTokenHttpInterceptor(token))
        task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        return {"token": token, "run": task.run.run_id, "task": task.task_id}


# -- An analyst's side.


class Relay:
    def __init__(self, http: httpx.Client, ticket: dict[str, Any], retry: Retry) -> None:
        self._client = _Runtime(http, RuntimeTokenHttpInterceptor(ticket["token"]))
        self._ticket, self._retry = ticket, retry
        self._arriving: dict[str, Delivery] = {}  # by the request's id

    def online(self) -> dict[str, tuple[int, str]]:
        """By the name that a node's key is registered under: its id, and since when it is there."""
        nodes = self._retry(self._client.GetNodes, runtime_pb2.GetNodesRequest()).nodes
        return {node.name: (node.node_id, node.last_activated_at) for node in nodes}

    def push(self, requests: dict[int, bytes], seconds: float) -> list[str]:
        """By node. It gives their ids."""
        run, task = self._ticket["run"], self._ticket["task"]
        whose = {"run_id": run, "src_task_id": task, "src_node_id": SUPERLINK_NODE_ID}
        when = {"created_at": time.time(), "ttl": seconds + CLOCK_SECONDS}
        parcels = [Parcel(data, dst_node_id=n, **whose, **when) for n, data in requests.items()]
        for batch in _batches(parcels, max(1, PIECE // max(each.size for each in parcels))):
            request = runtime_pb2.PushAppMessagesRequest(
                messages_list=[each.message for each in batch],
                message_object_trees=[each.tree for each in batch],
            )
            pushed = self._retry(self._client.PushMessages, request)
            for parcel in batch:
                parcel.upload(self._client, SUPERLINK_NODE_ID, pushed.session_id, self._retry)
        return [parcel.id for parcel in parcels]

    def pull(self, ids: Collection[str]) -> dict[str, bytes | Lost | None]:
        """The replies that there are, by their requests' ids. None is one that is on its way."""
        self._arriving = {name: each for name, each in self._arriving.items() if name in ids}
        found: dict[str, bytes | Lost | None] = {}
        for batch in _batches([name for name in ids if name not in self._arriving], MOST_PULLED):
            request = runtime_pb2.PullAppMessagesRequest(message_ids=batch)
            pulled = self._retry(self._client.PullMessages, request)
            for message, tree in zip(
                pulled.messages_list, pulled.message_object_trees, strict=True
            ):
                if (name := message.metadata.reply_to_message_id) not in ids:
                    continue
                if message.HasField("error"):  # Flower's own: the node or the message is gone
                    found[name] = Lost()
                else:
                    self._arriving[name] = Delivery(message, tree)
        for name, delivery in self._arriving.items():
            try:
                found[name] = delivery.download(self._client, SUPERLINK_NODE_ID, self._retry)
            except Lost as lost:
                found[name] = lost
        self._arriving = {
            name: each for name, each in self._arriving.items() if found[name] is None
        }
        return found

    def beat(self) -> None:
        self._client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())

    def end(self) -> None:
        with suppress(Unreachable):
            ending = runtime_pb2.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED)
            self._client.PushTaskOutput(ending)


def _batches(items: list[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


# -- A site's side.


def login_keys() -> tuple[bytes, str]:
    """Private and public, in the form that Flower takes."""
    key, keys = ec.generate_private_key(ec.SECP384R1()), serialization
    return (
        key.private_bytes(keys.Encoding.PEM, keys.PrivateFormat.OpenSSH, keys.NoEncryption()),
        spelled(key.public_key()),
    )


def spelled(key: ec.EllipticCurvePublicKey) -> str:
    form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return key.public_bytes(*form).decode()


def read_login(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(
            f"{path} is missing or damaged. Restore it; or remove it, run `fedsim cluster join` "
            "again, and have the new card put in the charter."
        )
    return key


class Mailbox:
    def __init__(self, http: httpx.Client, key: ec.EllipticCurvePrivateKey, retry: Retry) -> None:
        self._client = _Fleet(http, NodeAuthHttpInterceptor(key, key.public_key()))
        self._key, self._retry, self._node = _pem(key.public_key()), retry, Node()

    def enter(self) -> None:
        wish = fleet_pb2.ActivateNodeRequest(
            public_key=self._key, heartbeat_interval=HEARTBEAT_SECONDS
        )
        self._node = Node(node_id=self._retry(self._client.ActivateNode, wish).node_id)

    def leave(self) -> None:
        """Or its place would be kept for two heartbeats."""
        with suppress(Unreachable):
            self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id))

    def beat(self) -> None:
        self._client.SendNodeHeartbeat(
            heartbeat_pb2.SendNodeHeartbeatRequest(
                node=self._node, heartbeat_interval=HEARTBEAT_SECONDS
            )
        )

    def serve(self, answer: Callable[[bytes], bytes]) -> bool:
        """Answer a request, if one is waiting."""
        client, node, retry = self._client, self._node.node_id, self._retry
        pulled = retry(client.PullMessages, fleet_pb2.PullMessagesRequest(node=self._node))
        if not pulled.messages_list:
            return False
        delivery = Delivery(pulled.messages_list[0], pulled.message_object_trees[0])
        while (data := delivery.download(client, node, retry)) is None:
            time.sleep(0.02)
        asked = delivery.message.metadata
        parcel = Parcel(
            answer(data),
            src_node_id=node,
            dst_node_id=SUPERLINK_NODE_ID,
            reply_to_message_id=asked.message_id,
            **{key: getattr(asked, key) for key in ("run_id", "created_at", "ttl")},
        )
        request = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[parcel.message], message_object_trees=[parcel.tree]
        )
        parcel.upload(client, node, retry(client.PushMessages, request).session_id, retry)
        return True


def _pem(key: Any) -> bytes:
    form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(*form)
