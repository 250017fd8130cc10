import time

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

app = ServerApp()


def pull_all(grid, ids):
    waiting, replies = set(ids), []
    while True:
        replies += grid.pull_messages(waiting)
        waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        if not waiting:
            return replies
        time.sleep(0.05)


@app.main()
def main(grid: Grid, context: Context):
    while len(nodes := list(grid.get_node_ids())) < context.run_config["min-nodes"]:
        time.sleep(0.05)
    mean, errors = np.zeros(3), []
    for number in range(1, context.run_config["num-server-rounds"] + 1):
        config = ConfigRecord({"round": number, "clip": context.run_config["clip"]})
        content = RecordDict({"mean": ArrayRecord([mean]), "config": config})
        replies = pull_all(grid, grid.push_messages([Message(content, n, "train") for n in nodes]))
        steps = [r.content["step"].to_numpy_ndarrays()[0] for r in replies if r.has_content()]
        mean = mean + np.mean(steps, axis=0)
        errors += [(number, reply.error.code) for reply in replies if reply.has_error()]
    replies = grid.send_and_receive([Message(RecordDict(), n, "query.turns") for n in nodes])
    counts = [reply.content["counts"] for reply in replies]
    turns = sorted((c["partition-id"], c["num-partitions"], c["turns"]) for c in counts)
    np.savez(context.run_config["out"], mean=mean, errors=errors, turns=turns)
