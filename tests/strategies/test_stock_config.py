"""Under strategy=flower, the config that a strategy sends takes effect or is refused."""

import pytest
from fedsim.clients.sgd.stock import StockClient
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg

import fedsim
from tests.support.helpers import assert_same_model

SMALL = "data=mixture data.clients=3 data.rows=20 rounds=2 strategy.shuffle=false"


class Sending(FedAvg):
    def __init__(self, sent: dict):
        super().__init__()
        self.sent = sent

    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord(self.sent), grid)


class Halving(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        if server_round > 1:
            config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)


class Reading(StockClient):
    def train(self, request, cohort):
        assert request.options["colour"] == "red"
        return super().train(request, cohort)


def sending(config):
    return f"strategy=flower strategy.stock={__name__}.Sending strategy.options.sent={config}"


@pytest.mark.parametrize(
    ("config", "ours"),
    [
        ("{lr:0.01,local-epochs:2}", "strategy.lr=0.01 strategy.epochs=2"),
        ("{epochs:3,batch-size:4}", "strategy.epochs=3 strategy.batch_size=4"),
    ],
)
def test_it_takes_the_place_of_our_settings(run, config, ours):
    assert_same_model(run(SMALL, sending(config)), run(SMALL, "strategy=fedavg", ours), 1e-5)


def test_a_strategy_can_decay_the_rate_that_it_is_given(run):
    theirs = run(SMALL, f"strategy=flower strategy.stock={__name__}.Halving")
    ours = run(SMALL, "strategy=fedavg strategy.local.schedule=linear")  # 1, then 1/2
    assert_same_model(theirs, ours, 1e-5)


def test_a_client_of_ones_own_may_get_any_key(run):
    run(SMALL, sending("{colour:red}"), f"strategy.client._target_={__name__}.Reading")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (sending("{colour:red}"), "has colour, but they follow only lr"),
        (sending("{lr:-1}"), "lr=-1. Input should be greater"),
        (sending("{epochs:1,local-epochs:2}"), "Send only one"),
        ("strategy=flower strategy.options.configrecord_key=c", "read only arrays and config"),
    ],
)
def test_the_rest_is_refused(run, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(SMALL, words)
