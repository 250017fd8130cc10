import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp


def clipping_mod(message: Message, context: Context, call_next):
    """Like Flower's own mods, it edits the records in place."""
    clip = message.content["config"].pop("clip")
    reply = call_next(message, context)
    (step,) = reply.content["step"].to_numpy_ndarrays()
    reply.content["step"] = ArrayRecord([step * min(1, clip / np.linalg.norm(step))])
    return reply


app = ClientApp()


@app.train(mods=[clipping_mod])
def train(message: Message, context: Context):
    partition = context.node_config["partition-id"]
    counts = context.state.setdefault("counts", MetricRecord({"turns": 0}))
    counts["turns"] += 1
    if (partition, message.content["config"]["round"]) == (1, 2):
        raise RuntimeError("The battery is flat.")
    (mean,) = message.content.pop("mean").to_numpy_ndarrays()
    step = np.random.default_rng([partition, counts["turns"]]).normal(1, size=3) - mean
    if "momentum" in context.state:
        step += 0.5 * context.state["momentum"].to_numpy_ndarrays()[0]
    context.state["momentum"] = ArrayRecord([step])
    return Message(RecordDict({"step": ArrayRecord([step])}), reply_to=message)


@app.query("turns")
def turns(message: Message, context: Context):
    counts = MetricRecord({**context.state["counts"], **context.node_config})
    return Message(RecordDict({"counts": counts}), reply_to=message)
