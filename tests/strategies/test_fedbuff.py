"""The simulated clock, its deadline, and FedBuff."""

import heapq

import numpy as np
import pytest
from torch import nn

import fedsim
from tests.support import loops


def seconds_of(run):
    return dict(zip(run.clients["client"], run.clients["seconds"], strict=True))


def test_a_round_lasts_for_its_slowest_client_or_until_the_deadline(train):
    net, data = loops.problem()
    even = train(net, data, "rounds=2 strategy.epochs=2 clock=simulated clock.spread=0")
    assert even.history["clock"].tolist() == pytest.approx([0.6, 1.2])  # 30 rows, twice, at 0.01 s

    run = train(net, data, "rounds=3 clock=simulated clock.deadline=0.2")
    in_time = {name: data[name] for name, seconds in seconds_of(run).items() if seconds <= 0.2}
    assert 1 < len(in_time) < 7
    assert run.history["clock"].tolist() == pytest.approx([0.2, 0.4, 0.6])
    assert run.history["dropped"].tolist() == [7 - len(in_time)] * 3
    loops.assert_ends_at(run, loops.fedavg(net, in_time, 3))


def test_it_equals_a_loop_that_trains_each_client_when_it_begins(train):
    net, data = loops.problem()
    run = train(net, data, "strategy=fedbuff rounds=9 strategy.buffer=3 strategy.server_lr=0.7")
    seconds, x, now, times, training, idle = seconds_of(run), loops.vector(net), 0, [], [], [*data]
    for step in range(9):
        for name in idle:
            update = loops.change(net, x, data[name])
            heapq.heappush(training, (now + seconds[name], name, step, update))
        arrived = [heapq.heappop(training) for _ in range(3)]
        x = x + 0.7 * sum(update / (1 + step - began) ** 0.5 for *_, began, update in arrived) / 3
        idle, now = [name for _, name, *_ in arrived], arrived[-1][0]
        times.append(now)
    loops.assert_ends_at(run, x)
    assert run.history["clock"].tolist() == pytest.approx(times)
    assert run.history["bytes_down"].tolist() == [3 * (51 * 4 + 8)] * 9


def test_it_keeps_so_many_clients_at_work(train):
    net, _ = loops.problem()
    data = dict.fromkeys("abcdefghij", loops.problem(1)[1]["0"])
    words = "strategy=fedbuff rounds=6 strategy.buffer=2 strategy.concurrency=4 clock.spread=0"
    assert train(net, data, words).history["clock"].tolist() == pytest.approx(
        np.repeat([0.12, 0.24, 0.36], 2)
    )


def test_stale_updates_make_no_variance_negative(train):
    net = nn.Sequential(nn.BatchNorm1d(4, momentum=0.9), nn.Linear(4, 3))
    data = {name: (x / 10, y) for name, (x, y) in loops.problem()[1].items()}
    words = "strategy=fedbuff rounds=7 strategy.buffer=1 strategy.staleness=0 clock.spread=0"
    assert train(net, data, words).module()[0].running_var.min() > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy=fedbuff clock.deadline=3", "no clock.deadline"),
        ("strategy=fedbuff clock=none", "needs clock=simulated"),
        ("strategy=fedbuff strategy.buffer=200", "at most"),
        ("strategy=fedbuff participation=uniform", "participation=all"),
        ("strategy=fedavg clock=simulated clock.deadline=1e-9", "the fastest takes"),
        ("strategy=glm clock=simulated", "no turns of their own"),
        ("strategy=local clock=simulated", "take no turns"),
        ("strategy=pooled clock=simulated", "no clients to wait for"),
    ],
)
def test_refusals(run, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(words)


def test_a_client_that_drops_out_takes_no_place_in_the_buffer(train):
    words = "strategy=fedbuff rounds=6 strategy.buffer=2 participation.dropout=0.3"
    history = train(*loops.problem(), words).history
    assert history["clients"].tolist() == [2] * 6 and history["dropped"].any()


@pytest.mark.parametrize(
    "words", ["clock=simulated clock.deadline=0.2", "participation.dropout=0.5"]
)
def test_late_and_absent_clients_were_sent_the_model(train, words):
    history = train(*loops.problem(), f"rounds=2 {words}").history
    assert history["dropped"].any()
    assert history["bytes_down"].tolist() == [7 * 51 * 4] * 2
    assert history["bytes_up"].tolist() == (history["clients"] * 51 * 4).tolist()


@pytest.mark.parametrize(
    ("method", "models"), [("local", 1), ("ditto", 2), ("ifca strategy.restarts=3", 3)]
)
def test_a_turn_lasts_for_each_model_that_it_trains(train, method, models):
    run = train(*loops.problem(), f"rounds=1 strategy={method} clock=simulated clock.spread=0")
    assert run.history["clock"].item() == pytest.approx(30 * 0.01 * models)
