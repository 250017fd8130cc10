"""What a node makes of each fault, with the server's answers played to it."""

import ssl
from types import SimpleNamespace

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from fedsim.base.errors import InputError, RunError
from fedsim.cluster import connection, flower, network
from tests.support.sites import founded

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
KEY = ec.generate_private_key(ec.SECP384R1())


class Over(BaseException):
    pass


@pytest.fixture
def gives_up(monkeypatch):
    """Whether a node ends by itself. Each answer is an error or a status, and takes 10 s."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=lambda _: None)
    monkeypatch.setattr(connection, "pause", lambda *_, **__: None)
    monkeypatch.setattr(connection, "time", clock)

    def attend(patience, *answers):
        left = list(answers)

        def answer(request):
            if request.url.path.endswith("deactivate-node"):
                return httpx.Response(200)
            if not left:
                raise Over
            clock.now += 10
            if isinstance(given := left.pop(0), Exception):
                raise given
            return httpx.Response(given)

        line = connection.Connection("127.0.0.1:1", patience)
        http = httpx.Client(base_url="https://127.0.0.1:1", transport=httpx.MockTransport(answer))
        try:
            line.attend(flower.Mailbox(http, KEY, line.retry), bytes)
        except Over:
            return False
        except RunError:
            assert not left
            return True

    return attend


@pytest.mark.parametrize("fault", [*FAULTS, STRANGER, 401, 500], ids=str)
def test_a_node_comes_back_from_any_fault_and_says_so(gives_up, capsys, fault):
    assert not gives_up(0, 200, *[fault] * (2 if fault in (401, 500) else 100), 200)
    said = capsys.readouterr().err
    assert said.index("Waiting for runs") < said.index("was lost") < said.index("Connected again")
    assert said.count("Connected") == 2


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_uses_up_no_patience(gives_up, fault):
    assert gives_up(15, 412, 412, 412)
    # Its own place may be taken for 20 s, and only then does its patience begin again.
    assert not gives_up(15, 412, *[fault] * 100, *[412] * 4)
    assert gives_up(15, 412, *[fault] * 100, *[412] * 5)


def test_a_wrong_certificate_counts_only_until_the_right_one_was_seen(gives_up):
    assert gives_up(0, STRANGER)
    assert not gives_up(0, 200, *[STRANGER] * 10)


def test_a_run_that_has_ended_is_no_fault(gives_up, capsys):
    assert not gives_up(0, 200, 403, 200)
    assert "was lost" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "proxy"),
    [
        ({}, None),
        ({"HTTPS_PROXY": "proxy:3128"}, "http://proxy:3128"),
        ({"all_proxy": "socks5://proxy:1080", "no_proxy": "::1,fd00::/8"}, "socks5://proxy:1080"),
        ({"https_proxy": "proxy:3128", "no_proxy": "fd00::/8, 10.0.0.0/8"}, None),
        ({"https_proxy": "proxy:3128", "no_proxy": "10.1.2.3"}, None),
        ({"http_proxy": "proxy:3128"}, None),
    ],
)
def test_the_proxy_is_that_of_the_servers_address(tmp_path, monkeypatch, variables, proxy):
    folder = founded(tmp_path, "10.1.2.3:8443", []).folder
    monkeypatch.setattr("os.environ", variables)
    assert network.proxy_for("10.1.2.3:8443") == proxy
    assert network.proxy_for("127.0.0.1:8443") is None
    network.client("10.1.2.3:8443", folder).close()
    monkeypatch.setattr("os.environ", {"https_proxy": "gopher://proxy:70"})
    with pytest.raises(InputError, match="http://HOST:PORT"):
        network.client("10.1.2.3:8443", folder)
