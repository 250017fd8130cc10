"""Where torch computes, and its random numbers there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedsim.base.errors import InputError


def pick_device(name: str) -> torch.device:
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise InputError("device=cuda, but torch finds no GPU. Use device=cpu or device=auto.")
    return torch.device("cpu")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Modules draw from torch's global generator, so key it for a while and then put it back."""
    cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)
