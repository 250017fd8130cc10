"""What a node and its SuperNode make of each fault, with the server's answers played to them."""

import ssl
from types import SimpleNamespace

import httpx
import pytest
from flwr.common.constant import SubStatus
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supernode.nodestate import NodeStateFactory

from fedsim.cluster import connection, supernode

CUT = httpx.ReadError("[SSL: UNEXPECTED_EOF_WHILE_READING] EOF occurred in violation of protocol")
DOWN = httpx.ConnectError("[Errno 111] Connection refused")
STRANGER = httpx.ConnectError("[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed")
FAULTS = [
    CUT,
    DOWN,
    httpx.ConnectTimeout("_ssl.c:989: The handshake operation timed out"),
    httpx.WriteTimeout("The write operation timed out"),
    httpx.ProxyError("503 Service Unavailable"),
    ssl.SSLError("decryption failed or bad record mac"),
    502,
    504,
]


class Node:
    def __init__(self, path):
        self.path, self.now, self.connection = path, 0, None

    def attend(self, *answers):
        """One SuperNode. Each answer is an error or a status, and takes 10 s."""
        left = list(answers)

        def answer(request):
            self.now += 10
            if isinstance(given := left.pop(0), Exception):
                raise given
            return httpx.Response(given)

        self.connection.begin()
        with supernode.PersistentClient("http://127.0.0.1:1", verify=False) as client:
            client._client = httpx.Client(transport=httpx.MockTransport(answer))
            try:
                client.ActivateNode(ActivateNodeRequest())
                while left:
                    client.PullMessages(PullMessagesRequest())
            except httpx.HTTPError:
                assert not left
        self.connection.end()
        return self.connection


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path / "news")
    monkeypatch.setenv(connection.NEWS_FILE, str(node.path))
    monkeypatch.setattr(supernode, "pause", lambda *_: None)
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: node.now))
    node.connection = connection.Connection("the server", node.path)
    return node


@pytest.mark.parametrize("fault", [*FAULTS, STRANGER], ids=str)
def test_a_node_comes_back_from_any_fault_and_says_so(node, capsys, fault):
    assert not node.attend(200, *[fault] * 100, 200).refused_for(0)
    said = capsys.readouterr().err
    assert said.index("Waiting for runs") < said.index("was lost") < said.index("Connected again")
    assert said.count("Connected") == 2


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_uses_up_no_patience(node, fault):
    assert not node.attend(412).refused_for(15)
    assert not node.attend(*[fault] * 100, 412).refused_for(0)
    # Its own place may be taken for 20 s.
    assert not node.attend(412).refused_for(0) and not node.attend(412).refused_for(0)
    assert not node.attend(412).refused_for(15) and not node.attend(412).refused_for(15)
    assert node.attend(412).refused_for(15)


def test_a_wrong_certificate_counts_only_until_the_right_one_was_seen(node):
    assert node.attend(STRANGER).refused_for(0)
    node.attend(200)
    assert not any(node.attend(STRANGER).refused_for(0) for _ in range(10))


def test_a_supernode_forgets_the_tasks_that_are_done(monkeypatch):
    monkeypatch.setattr(supernode, "_push_messages", lambda **_: None)
    state = NodeStateFactory(objectstore_factory=ObjectStoreFactory()).state()
    *done, waiting = (state.create_task(TaskType.CLIENT_APP, run_id=1) for _ in range(4))
    for task in done:
        state.finish_task(task, SubStatus.STOPPED, "")
    supernode.push_and_forget(state=state)
    assert [task.task_id for task in state.get_tasks()] == [waiting]
