from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from message_app import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context):
    x, y = task.load_data(context.node_config["partition-id"])
    model = message.content["arrays"].to_numpy_ndarrays()
    model = task.train(model, x, y, message.content["config"]["lr"])
    content = {"arrays": ArrayRecord(model), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context):
    x, y = task.load_data(context.node_config["partition-id"])
    loss = task.loss(message.content["arrays"].to_numpy_ndarrays(), x, y)
    metrics = MetricRecord({"loss": loss, "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
