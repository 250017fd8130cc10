"""Where torch computes, and its random numbers there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedsim.base import console
from fedsim.base.errors import InputError

CPU = torch.device("cpu")
BYTES_A_NUMBER = 512  # of a card's memory: a step holds several chunks, beside the rows


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    if not torch.cuda.is_available():
        raise InputError("device=cuda, but torch finds no GPU. Use device=cpu or device=auto.")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats only with this
    if fault := _fault():
        problem = f"This build of torch can't run on the GPU ({fault})."
        if name == "cuda":
            raise InputError(f"{problem} Install one that supports the card, or use device=cpu.")
        console.warn(f"{problem} Using the CPU.")
        return CPU
    # TF32 has too few digits to pass the trials of the fast paths, and a seed must fix the result.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    # Or `index_add` and `scatter_add`, as for tokens' embeddings, would add in any order.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return torch.device("cuda", torch.cuda.current_device())


def _fault() -> str | None:
    """Torch finds cards for which it has no kernels."""
    try:
        torch.ones(2, 2, device="cuda").square().mm(torch.ones(2, 2, device="cuda")).cpu()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def chunk_size(device: torch.device, on_cpu: int) -> int:
    """How many numbers a step may hold. It follows all of a card's memory, so that runs repeat."""
    if device.type != "cuda":
        return on_cpu
    return max(on_cpu, torch.cuda.get_device_properties(device).total_memory // BYTES_A_NUMBER)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """It doesn't wait for the card to finish its work. On the CPU it shares the array's memory."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def global_generator(device: torch.device) -> torch.Generator:
    cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if cuda else torch.default_generator


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Keys torch's global generators for a while. torchvision always draws from the CPU's."""
    generators = [global_generator(each) for each in {CPU, device}]
    before = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)
