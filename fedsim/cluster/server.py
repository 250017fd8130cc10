"""`fedsim cluster server`: Flower's SuperLink on loopback, and the gateway in front of it."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import yaml

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError, listed
from fedsim.base.processes import free_port, last_words, running, stop_on_sigterm
from fedsim.cluster import flower
from fedsim.cluster.folder import Cluster, initialise
from fedsim.site.keys import FEWEST_SITES, identity, spelled_key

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


# -- A throw-away cluster on loopback, whose sites each take a share of the run's own data.

MOST_SITES = 16  # each is two processes


@contextmanager
def throw_away(count: int, secure: bool) -> Iterator[tuple[Cluster, Callable[[], None]]]:
    """Also gives a function that raises if a node has ended."""
    if count > MOST_SITES:
        raise InputError(f"A throw-away cluster has up to {MOST_SITES} nodes, not {count:,}.")
    if secure and count < FEWEST_SITES:
        raise InputError(
            f"Secure sums need {FEWEST_SITES} sites or more, as each of two could subtract "
            f"its own sum from the total. Use runtime.nodes={FEWEST_SITES}."
        )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-")))
        sites, port = [f"site{number + 1}" for number in range(count)], free_port()
        # Only this machine can reach loopback, so there is no gateway, and its port is unused.
        cluster = initialise(folder, "127.0.0.1:1", sites, port)
        stack.enter_context(superlink(cluster))
        nodes, pinned = {}, _roster(cluster) if secure else None
        for index, site in enumerate(sites):
            bundle = cluster.bundle(site)
            chosen: dict[str, object] = {"server": f"127.0.0.1:{port}", "rehearsal": [index, count]}
            chosen |= {"format": files.FORMAT, "allow_rows": True, "allow_scores": True}
            chosen |= {"roster": pinned, "min_cell": None}
            stored = files.read_yaml(bundle / "site.yaml") | chosen
            files.write_text(bundle / "site.yaml", yaml.safe_dump(stored))
            command = [sys.executable, "-m", "fedsim", "cluster", "node", bundle]
            nodes[bundle / "node.log"] = stack.enter_context(running(command, bundle / "node.log"))
        for node in nodes.values():
            stack.callback(node.terminate)  # all at once, before any is waited for

        def check() -> None:
            for log, node in nodes.items():
                if node.poll() is not None:
                    raise RunError(f"A node of the throw-away cluster ended:\n{last_words(log)}")

        try:
            yield cluster, check
        except RunError as error:  # the logs are about to go
            failed = [log for log in nodes if "Traceback" in log.read_text(errors="replace")]
            if not failed:
                raise
            raise RunError(f"{error}\n{last_words(failed[0])}") from None


def _roster(cluster: Cluster) -> dict[str, str]:
    keys = {site: identity(cluster.bundle(site), create=True) for site in cluster.sites}
    return {site: spelled_key(key.public_key()) for site, key in keys.items()}
