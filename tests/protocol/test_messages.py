from dataclasses import replace

import numpy as np

from fedsim import Reply


def test_updates_are_the_term_of_that_name():
    first, second, given = np.ones((2, 1)), np.zeros((2, 1)), {"other": np.ones(2)}
    reply = Reply(updates=first, terms=given)
    assert reply.terms["update"] is first and "update" not in given
    assert replace(reply, terms={"update": second}).updates is second
    reply.updates = second
    assert reply.terms["update"] is second and Reply().updates is None
