"""The door fixes the order of its stages, however they were given."""

from types import SimpleNamespace

import numpy as np

from fedsim.aggregation.door import Door, Plain, Query, Stage, Step
from fedsim.protocol.messages import Reply, Request

ORDER = ["ATTACK", "COMPRESS", "CLIP", "NOISE", "RULES", "MASK"]


class Noting(Stage):
    def __init__(self, step, calls):
        self.step, self._calls = step, calls

    def each(self, request, reply, chunk):
        self._calls.append(("each", self.step.name))
        return Reply(terms={"x": reply.terms["x"] + 1})

    def check(self, request, total, cohort):
        self._calls.append(("check", self.step.name))

    def seal(self, request, reply, cohort):
        self._calls.append(("seal", self.step.name))
        return Reply({"x": 2 * reply["x"]})

    def open(self, query, reply):
        self._calls.append(("open", self.step.name))
        return reply


def test_a_node_sums_after_each_and_checks_before_any_seal():
    calls, request, chunk = [], Request("any"), SimpleNamespace(ids=np.arange(3))
    door = Door(*(Noting(step, calls) for step in reversed(Step)))
    total = door.each(request, Reply(terms={"x": np.zeros(3)}), chunk)
    assert door.seal(request, total, chunk)["x"] == 3 * 6 * 2**6
    assert calls == [(hook, step) for hook in ("each", "check", "seal") for step in ORDER]


def test_the_server_opens_in_reverse_and_a_new_stage_leaves_the_old_door_as_it_was():
    channel = SimpleNamespace(send=list, messages=lambda *_: [], accept=iter)
    calls, plain = [], Plain(channel)
    staged = plain.with_stage(Noting(Step.NOISE, calls)).with_stage(Noting(Step.COMPRESS, calls))
    for aggregator in (plain, staged):
        aggregator.ask(Query(Request("any"), np.arange(3)))
    assert calls == [("open", "NOISE"), ("open", "COMPRESS")]
