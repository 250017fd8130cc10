"""`fedsim cluster server`: Flower's SuperLink on loopback, and the gateway in front of it."""

import os
import shutil
import signal
import subprocess
import sysconfig
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError, listed
from fedsim.cluster import flower
from fedsim.cluster.folder import Cluster
from fedsim.cluster.processes import last_words, running, stop_on_sigterm

START_SECONDS = 120


def serve(folder: Path) -> None:
    cluster = Cluster.open(folder)
    nginx = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    if nginx is None:
        raise InputError("The gateway needs nginx. On Debian or Ubuntu: apt install nginx-light")
    stop_on_sigterm()
    folder = cluster.folder
    busy = f"The server of {folder} is already running."
    with files.locked(folder / "lock", busy), superlink(cluster) as link:
        console.say(f"Serving {listed(cluster.sites, 20)} at {cluster.address}")
        while True:
            _keep_gateway(nginx, folder, link)
            if link.poll() is not None:
                raise RunError(f"The SuperLink ended:\n{last_words(folder / 'superlink.log')}")
            console.warn("The gateway ended. Starting it again.")


def _keep_gateway(nginx: str, folder: Path, link: subprocess.Popen) -> None:
    """Until it ends, or the SuperLink does. It is an error if it never gets to listen."""
    log, pid, listened = folder / "gateway.log", folder / "nginx.pid", False
    pid.unlink(missing_ok=True)  # nginx writes it once it has its port
    # nginx.conf sends the errors to stderr. Only nginx 1.19.5 and later have an option for that.
    with running([nginx, "-p", folder, "-c", "nginx.conf", "-g", "daemon off;"], log) as gate:
        while link.poll() is None and gate.poll() is None:
            listened = listened or pid.exists()
            time.sleep(0.1)
    with suppress(ProcessLookupError):  # if it was killed, its workers still hold the port
        os.killpg(gate.pid, signal.SIGKILL)
    if link.poll() is None and not (listened or pid.exists()):
        raise RunError(f"The gateway did not start:\n{last_words(log)}")


@contextmanager
def superlink(cluster: Cluster) -> Iterator[subprocess.Popen]:
    """Ready for the sites. It keeps nothing on disk, so their keys are registered at each start."""
    folder, log = cluster.folder, cluster.folder / "superlink.log"
    command = [
        shutil.which("flower-superlink", path=sysconfig.get_path("scripts")) or "flower-superlink",
        *("--host", "127.0.0.1", "--port", cluster.link_port, "--isolation", "process"),
        *("--ssl-ca-certfile", folder / "ca.crt", "--ssl-certfile", folder / "server.crt"),
        *("--ssl-keyfile", folder / "server.key", "--enable-supernode-auth"),
        *("--superexec-auth-secret-file", folder / "executor.key"),
    ]
    quiet = {"FLWR_HOME": str(folder / "flower"), "FLWR_LOG_LEVEL": "WARNING"}
    # It has nothing to save, and on SIGTERM it would wait for ever on a stalled connection.
    with running(command, log, signal.SIGKILL, **quiet) as process:
        with closing(control(cluster)) as routes:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(routes):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RunError(f"The SuperLink did not start:\n{last_words(log)}")
                time.sleep(0.1)
            for site in cluster.sites:
                try:
                    routes.register(site, cluster.public_key(site).read_bytes())
                except (ValueError, flower.Unreachable):
                    raise InputError(
                        f"{cluster.public_key(site)} is not a P-384 public key, or is another "
                        "site's too. Replace it or remove it."
                    ) from None
        yield process


def control(cluster: Cluster) -> flower.Control:
    folder = cluster.folder
    return flower.Control(cluster.link_port, folder / "ca.crt", folder / "executor.key")


def _answers(routes: flower.Control) -> bool:
    try:
        routes.registered()
    except flower.Unreachable:
        return False
    return True
