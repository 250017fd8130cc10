"""`fedsim flower`: a ServerApp in this thread, and its nodes one after another."""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from flwr.app import Context, RecordDict, UserConfig
from flwr.common.constant import SUPERLINK_NODE_ID

from fedsim.apps.generators import ClientGenerators
from fedsim.apps.grid import AppGrid
from fedsim.apps.node import AppNode
from fedsim.apps.project import Project, load
from fedsim.apps.waiting import refusing_to_wait
from fedsim.base.errors import InputError, RunError
from fedsim.protocol.grid import RUN_ID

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
