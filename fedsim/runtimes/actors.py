"""Nodes as long-lived Ray actors, each of which keeps its share of the data and state."""

import copy
import logging
import os
import site
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.base import console
from fedsim.base.errors import InputError, NodeLost, RunError, explanation, listed
from fedsim.base.processes import environment
from fedsim.base.settings import Name, NonNegative, Positive
from fedsim.config.checking import check
from fedsim.config.config import Config
from fedsim.protocol.channel import TIMEOUT, LocalGrid
from fedsim.runtimes.local import NodeRows, Simulation

START_SECONDS = 300
FEWEST_CPUS = 0.1


@dataclass(kw_only=True)
class RayRuntime(Simulation):
    address: Name | None
    cpus: Positive | None
    gpus: NonNegative

    def __post_init__(self) -> None:
        if find_spec("ray") is None:
            raise InputError('runtime=ray needs the extra. In the clone: pip install ".[ray]"')
        self._actors: list[Any] = []
        self._home: str | None = None  # the user's, if the cluster was started with another

    @contextmanager
    def session(self) -> Iterator[None]:
        with ExitStack() as self._cleanup:
            yield

    def start(self, count: int, rows: Iterable[NodeRows], config: Config) -> Grid:
        if config.device == "cuda" and not self.gpus:
            raise InputError(
                "device=cuda, but Ray hides the GPUs from nodes that ask for none. Give each its "
                "share, as in runtime.gpus=0.5."
            )
        ray = self._connected()
        if config.device == "auto" and not self.gpus and ray.cluster_resources().get("GPU"):
            console.warn(
                "Ray has a GPU, but with runtime.gpus=0 the nodes compute on the CPU. Give each "
                "its share, as in runtime.gpus=0.5, or say device=cpu."
            )
        self._stop_actors()
        self._cleanup.callback(self._stop_actors)
        actor = ray.remote(_Actor).options(**self._resources(count), scheduling_strategy="SPREAD")
        self._actors = [actor.remote(self._home) for _ in range(count)]
        begun = [
            a.host.remote(*own, config.tree) for a, own in zip(self._actors, rows, strict=True)
        ]
        _results(begun, START_SECONDS)
        return RayGrid(list(self._actors))

    def _connected(self) -> Any:
        # A cluster of our own stays on loopback. Ray reads this on import.
        with environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0" if self.address is None else None):
            import ray

            if ray.is_initialized():
                return ray
            # Without this file in its home folder, a Ray head asks cloud services where it runs.
            home = self._cleanup.enter_context(tempfile.TemporaryDirectory())
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            own = {"address": "local", "include_dashboard": False}
            self._cleanup.callback(ray.shutdown)
            self._home = str(Path.home()) if self.address is None else None
            # Python would look for the packages of `pip install --user` in the false home.
            false_home = {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
            with environment(**(false_home if self.address is None else {})):
                try:
                    ray.init(
                        **({"address": self.address} if self.address else own),
                        logging_level=logging.ERROR,
                    )
                except (ConnectionError, ValueError) as error:
                    raise InputError(
                        f"runtime.address={self.address} is no Ray cluster: {error}"
                    ) from None
        return ray

    def _resources(self, count: int) -> dict[str, float]:
        import ray

        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return {"num_cpus": cpus_each(machines, count, self.cpus, self.gpus), "num_gpus": self.gpus}

    def _stop_actors(self) -> None:
        import ray

        while self._actors:
            ray.kill(self._actors.pop())


class RayGrid(LocalGrid):
    def deliver(self, messages: list[Message]) -> list[Message]:
        return _results(
            [self._nodes[m.metadata.dst_node_id - 1].handle.remote(m) for m in messages], TIMEOUT
        )


class _Actor:
    def __init__(self, home: str | None) -> None:
        if home is not None:  # only Ray's own processes need the false one
            os.environ["HOME"] = home

    def host(self, first: int, parts: Any, tree: dict[str, Any]) -> None:
        # Ray hands arrays over read-only, and the node encodes them in place.
        self._node = check(tree).build_node(first, copy.deepcopy(parts))

    def handle(self, message: Message) -> Message:
        return self._node.handle(message)


def cpus_each(
    machines: list[dict[str, float]], count: int, cpus: float | None, gpus: float
) -> float:
    """The share asked for, or else the largest that fits. An actor can't span two machines."""

    def places(machine: dict[str, float], share: float) -> int:
        needs = {"CPU": share, "GPU": gpus}
        return min(int(machine.get(name, 0) / each + 1e-9) for name, each in needs.items() if each)

    largest = int(max(machine.get("CPU", 0) for machine in machines))
    shares = [cpus] if cpus else [*range(largest, 0, -1), *(n / 100 for n in range(99, 0, -1))]
    for share in shares:
        if share >= FEWEST_CPUS and sum(places(machine, share) for machine in machines) >= count:
            return share
    sizes = listed(f"{m.get('CPU', 0):g} CPUs and {m.get('GPU', 0):g} GPUs" for m in machines)
    raise InputError(
        f"{count:,} nodes don't fit on the cluster's machines ({sizes}). Lower runtime.nodes, "
        f"runtime.cpus or runtime.gpus; a node needs at least {FEWEST_CPUS} CPU, on one machine."
    )


def _results(pending: list[Any], seconds: float) -> list[Any]:
    import ray
    from ray import exceptions

    try:
        return ray.get(pending, timeout=seconds)
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError) or explanation(error.cause):
            raise error.cause from None
        raise
    except exceptions.GetTimeoutError:
        raise RunError(
            f"A Ray actor did not answer in {seconds:g} s. Check that the cluster has room for it."
        ) from None
    except (exceptions.RayActorError, exceptions.OutOfMemoryError):
        raise NodeLost("A Ray actor died.") from None
