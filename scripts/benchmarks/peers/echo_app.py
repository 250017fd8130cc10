"""The least that a Flower app can do. It is copied into an app folder, and imports only Flower."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

POLL_SECONDS = 0.05  # `send_and_receive` would sleep for 3 s

client = ClientApp()
server = ServerApp()


@client.train()
def echo(message: Message, context: Context) -> Message:
    return Message(message.content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    config, seconds = context.run_config, []
    while len(nodes := list(grid.get_node_ids())) < int(config["nodes"]):
        time.sleep(POLL_SECONDS)
    rng = np.random.default_rng(0)
    for _ in range(int(config["rounds"])):
        payload = rng.random(int(config["numbers"]), np.float32)
        began = time.perf_counter()
        content = RecordDict({"arrays": ArrayRecord([payload])})
        pending = set(grid.push_messages([Message(content, node, "train") for node in nodes]))
        while pending:
            time.sleep(POLL_SECONDS)
            for reply in grid.pull_messages(pending):
                if reply.has_error():
                    raise RuntimeError(reply.error.reason)
                pending.remove(reply.metadata.reply_to_message_id)
        seconds.append(time.perf_counter() - began)
    Path(str(config["out"])).write_text(json.dumps(seconds))
