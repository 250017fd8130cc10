"""Apps on Flower's own simulator, started as its `flwr-simulation` process starts one.

    python -m tests.support.flower_simulator NODES ACTORS APP RUN_CONFIG [APP RUN_CONFIG ...]

`flwr run` would also start a SuperLink, and pack and install the app. That time is left out.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from flwr.app import Context, RecordDict
from flwr.common.config import get_fused_config_from_dir, get_project_config, parse_config_args
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.simulation.run_simulation import _run_simulation
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supercore.telemetry import EventType


def simulate(folder: Path, nodes: int, actors: int, run_config: str) -> None:
    run = Run.create_empty(1)
    run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
    run.override_config = parse_config_args([run_config])
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID
    components = get_project_config(folder)["tool"]["flwr"]["app"]["components"]
    config = get_fused_config_from_dir(folder, run.override_config)
    _run_simulation(
        num_supernodes=nodes,
        exit_event=EventType.FLWR_SIMULATION_RUN_LEAVE,
        server_app_attr=components["serverapp"],
        client_app_attr=components["clientapp"],
        server_app_context=Context(1, SUPERLINK_NODE_ID, {}, RecordDict(), config),
        backend_config={
            "init_args": {"address": "local", "num_cpus": actors},
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
        },
        app_dir=str(folder),
        run=run,
        is_app=True,
    )


def main(nodes: str, actors: str, *pairs: str) -> None:
    folders, configs = pairs[::2], pairs[1::2]
    # Ray is slow to start, so the apps share it. Its workers get the path as it is by then.
    sys.path += folders
    with patch("ray.shutdown") if len(folders) > 1 else nullcontext():
        for folder, run_config in zip(folders, configs, strict=True):
            simulate(Path(folder), int(nodes), int(actors), run_config)


if __name__ == "__main__":
    main(*sys.argv[1:])
