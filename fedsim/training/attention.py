"""Torch's attention under `vmap`, with dropout that is keyed by client."""

import inspect
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.training.arithmetic import linear, softmax
from fedsim.training.recurrent import Dropout

MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)
MOST_KEYS = 128  # with more, torch's own kernel is better, as it stores no scores


def scaled_dot_product(
    drop: Dropout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    return _weights(drop, query, key, attn_mask, dropout_p, is_causal, scale) @ value


def multi_head(drop: Dropout, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """`multi_head_attention_forward`, whose inputs have the axes tokens, rows and features."""
    bound = MULTI_HEAD.bind(*arguments, **options)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    extras = (call.bias_k, call.static_k, call.static_v)
    if call.add_zero_attn or call.query.dim() != 3 or any(each is not None for each in extras):
        raise NotImplementedError("attention with added keys, or with no axis of rows")
    query, key, value = _projected(call)
    rows, heads = query.shape[:2]
    # As torch does, take the hint in place of the mask where nothing else is needed.
    causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    mask = None if causal else _additive(call.attn_mask)
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (rows, heads))
    if (padding := _additive(call.key_padding_mask)) is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    dropout = call.dropout_p if call.training else 0.0
    weights = _weights(drop, query, key, mask, dropout, causal, None, not call.need_weights)
    mixed = (weights @ value).transpose(1, 2).flatten(2)
    out = linear(mixed, call.out_proj_weight, call.out_proj_bias).transpose(0, 1)
    if dropout:  # a later dropout's mask follows the layout, so have torch's
        out = out.contiguous()
    if not call.need_weights:
        return out, None
    return out, weights.mean(1) if call.average_attn_weights else weights


def _projected(call: SimpleNamespace) -> list[Tensor]:
    """Queries, keys and values, each with the axes rows, heads, tokens and features."""
    inputs = [x.transpose(0, 1) for x in (call.query, call.key, call.value)]
    if call.query is call.key is call.value and not call.use_separate_proj_weight:
        parts = list(linear(inputs[0], call.in_proj_weight, call.in_proj_bias).chunk(3, 2))
    else:
        separate = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
        matrices = separate if call.use_separate_proj_weight else call.in_proj_weight.chunk(3)
        biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
        parts = list(map(linear, inputs, matrices, biases))
    return [part.unflatten(2, (call.num_heads, -1)).transpose(1, 2) for part in parts]


def _additive(mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, -math.inf, 0.0)


def _weights(
    drop: Dropout,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    allows_blind: bool = True,
) -> Tensor:
    """With `allows_blind`, a query whose keys are all masked gets zeros, and not NaN."""
    if key.size(-2) > MOST_KEYS:
        raise NotImplementedError(f"attention to over {MOST_KEYS} tokens")
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf, device=query.device).triu(1)
    if mask is None:
        weights = softmax(scores)
    else:
        blind = mask.isneginf().all(-1, keepdim=True) & allows_blind
        weights = softmax(scores + mask.masked_fill(blind, 0)) * ~blind
    return drop(weights, dropout) if dropout else weights
