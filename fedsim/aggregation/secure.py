"""The server's part in secure sums. It has a sum only once every site has answered one request."""

import json
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from flwr.app import Message

from fedsim.aggregation import masks
from fedsim.aggregation.aggregator import Query
from fedsim.aggregation.fixed_point import FLOAT32_BITS
from fedsim.aggregation.plain import Plain
from fedsim.base.errors import RunError
from fedsim.protocol.channel import Channel
from fedsim.protocol.messages import Reply, Request, from_json_array, is_for_node, merge

ATTEMPTS = 5


class Secure(Plain):
    """A request is never put again to only some sites: all get it anew, and so have new masks."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._keys: str | None = None
        self._bits = list(FLOAT32_BITS)  # the first is in use

    def messages(self, query: Query) -> list[Message]:
        if is_for_node(query.request.phase) or not (len(query.clients) or query.to_all_nodes):
            return super().messages(query)
        self._keys = self._keys or self._signed_keys()
        options = query.request.options | {masks.KEYS: self._keys, masks.BITS: self._bits[0]}
        request, to_all = replace(query.request, options=options), query.to_all_nodes
        return super().messages(
            replace(query, request=request, to_all_nodes=to_all or query.is_round)
        )

    def combine(self, replies: Iterable[Message]) -> Reply:
        if masks.KEYS not in self._query.request.options:
            return super().combine(replies)
        for attempt in range(ATTEMPTS):
            if attempt:
                replies = self.send(self.messages(self._query))
            with self._channel.tentatively() as keep:
                if (total := self._total(list(replies))) is not None:
                    keep()
                    return total
        raise RunError(
            f"Some site was restarted in each of {ATTEMPTS} attempts at one secure sum. Once all "
            "nodes keep running, continue with `fedsim resume`."
        )

    def _total(self, replies: list[Message]) -> Reply | None:
        """None if everyone must be asked again."""
        if any(reply.has_error() for reply in replies):  # a missing site has stopped the run
            self._keys = None
            return None
        answers = list(self._channel.accept(replies))
        uploads = [answer.sums for answer in answers if masks.CHECK in answer.sums]
        if not uploads:
            return merge(answers)
        if len(uploads) < self._channel.nodes:
            raise RunError(
                f"Only some sites have sums for '{self._query.request.phase}', but a secure sum "
                "needs all of them. Ask every client, or run without runtime.secure."
            )
        totals, misfits = masks.unmasked(uploads)
        if len(self._bits) > 1 and any(totals[name].dtype == np.float32 for name in misfits):
            del self._bits[0]
            return None
        totals |= {name: np.full(totals[name].shape, np.nan) for name in misfits}
        reply = merge(replace(answer, sums={}) for answer in answers)
        reply.sums = {name: sum_.item() if not sum_.ndim else sum_ for name, sum_ in totals.items()}
        return reply

    def _signed_keys(self) -> str:
        channel = self._channel
        replies = channel.send(channel.messages(Request(masks.KEY), channel.everyone, 0))
        return json.dumps([from_json_array(reply["key"]) for reply in channel.accept(replies)])
