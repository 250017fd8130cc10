"""`fedsim cluster server`: Flower's SuperLink on loopback, and the gateway in front of it."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError, listed
from fedsim.base.processes import last_words, refuse_windows, running, stop_on_sigterm
from fedsim.cluster import flower, network, templates, tickets
from fedsim.cluster.folder import Cluster
from fedsim.site.charter import CHARTER, Charter
from fedsim.site.settings import parse_address

START_SECONDS = 120
MESSAGES = "push-messages|pull-messages|push-object|pull-object|confirm-message-received"
FLEET_ROUTES = f"activate-node|deactivate-node|send-node-heartbeat|{MESSAGES}"
RUNTIME_ROUTES = f"get-nodes|send-task-heartbeat|push-task-output|{MESSAGES}"


class Members:
    """Those whom the server lets in. It follows the charter, so a change needs no restart."""

    def __init__(self, cluster: Cluster, control: flower.Control) -> None:
        self._cluster, self._control = cluster, control
        self.charter = Charter(members=[])
        self._changed: int | None = None

    def follow(self) -> None:
        cluster, path = self._cluster, self._cluster.folder / CHARTER
        if (changed := path.stat().st_mtime_ns if path.exists() else 0) == self._changed:
            return
        self._changed, charter = changed, cluster.charter()
        try:
            self._control.register({name: str(card.login) for name, card in charter.sites.items()})
        except (ValueError, flower.Unreachable):
            raise InputError(
                f"A site's key in {path} can't be registered. Add its card again."
            ) from None
        self.charter = charter
        if charter.sites:
            console.say(f"Serving {listed(charter.sites, 20)} at {cluster.address}")
        else:
            console.say(f"Serving at {cluster.address}. `fedsim cluster add` lets members in.")


def serve(folder: Path) -> None:
    refuse_windows("The server")
    cluster = Cluster.open(folder)
    nginx = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    if nginx is None:
        raise InputError("The gateway needs nginx. On Debian or Ubuntu: apt install nginx-light")
    network.check_expiry(folder)
    stop_on_sigterm()
    busy = f"The server of {folder} is already running."
    with files.locked(folder / "lock", busy), superlink(cluster) as (link, control):
        members = Members(cluster, control)
        members.follow()
        with tickets.Office(control, lambda: members.charter).listening() as port:
            files.write_text(folder / "nginx.conf", gateway_config(cluster, port))
            while True:
                _keep_gateway(nginx, folder, link, members.follow)
                if link.poll() is not None:
                    raise RunError(f"The SuperLink ended:\n{last_words(folder / 'superlink.log')}")
                console.warn("The gateway ended. Starting it again.")


def gateway_config(cluster: Cluster, ticket_port: int) -> str:
    host, port = parse_address(cluster.address, "address")
    return templates.filled(
        "nginx.conf",
        listen=f"{host}:{port}" if _is_loopback(host) else port,
        link_port=cluster.link_port,
        fleet_routes=FLEET_ROUTES,
        runtime_routes=RUNTIME_ROUTES,
        ticket_route=tickets.ROUTE,
        ticket_port=ticket_port,
    )


def _keep_gateway(
    nginx: str, folder: Path, link: subprocess.Popen, meanwhile: Callable[[], None]
) -> None:
    """Until it ends, or the SuperLink does. It is an error if it never gets to listen."""
    log, pid, listened = folder / "gateway.log", folder / "nginx.pid", False
    pid.unlink(missing_ok=True)  # nginx writes it once it has its port
    # nginx.conf sends the errors to stderr. Only nginx 1.19.5 and later have an option for that.
    with running([nginx, "-p", folder, "-c", "nginx.conf", "-g", "daemon off;"], log) as gate:
        while link.poll() is None and gate.poll() is None:
            listened = listened or pid.exists()
            try:
                meanwhile()
            except InputError as error:
                console.warn(f"{error} The earlier charter stays in force.")
            time.sleep(0.1)
    with suppress(ProcessLookupError):  # if it was killed, its workers still hold the port
        os.killpg(gate.pid, signal.SIGKILL)
    if link.poll() is None and not (listened or pid.exists()):
        raise RunError(f"The gateway did not start:\n{last_words(log)}")


@contextmanager
def superlink(cluster: Cluster) -> Iterator[tuple[subprocess.Popen, flower.Control]]:
    """Once it answers. It keeps nothing on disk, so it knows no site yet."""
    folder, log = cluster.folder, cluster.folder / "superlink.log"
    command = [
        *(sys.executable, "-P", "-c", flower.SUPERLINK),
        *("--host", "127.0.0.1", "--port", cluster.link_port, "--isolation", "process"),
        *("--ssl-ca-certfile", folder / "ca.crt", "--ssl-certfile", folder / "server.crt"),
        *("--ssl-keyfile", folder / "server.key", "--enable-supernode-auth"),
        *("--superexec-auth-secret-file", folder / "executor.key"),
    ]
    variables = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    variables |= {"FLWR_HOME": str(folder / "flower"), "FLWR_LOG_LEVEL": "WARNING"}
    with (
        network.client(f"127.0.0.1:{cluster.link_port}", folder) as http,
        # It has nothing to save, and on SIGTERM it would wait for ever on a stalled connection.
        running(command, log, signal.SIGKILL, **variables) as process,
    ):
        control = flower.Control(http, (folder / "executor.key").read_bytes())
        deadline = time.monotonic() + START_SECONDS
        while not control.answers():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"The SuperLink did not start:\n{last_words(log)}")
            time.sleep(0.1)
        yield process, control


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
