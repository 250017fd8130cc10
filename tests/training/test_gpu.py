"""On a GPU: the CPU's results, the same bits twice, and the fast path. They skip without one."""

import numpy as np
import pytest
import torch
from torchvision.transforms import RandomHorizontalFlip

from tests.support.helpers import assert_same_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

ROWS = "strategy=dp_sgd privacy=bisr participation.per_round=16"
FLIP = RandomHorizontalFlip()
CASES = [
    ("images", "model=mlp strategy=fedavg"),
    ("images", "model=cnn strategy=fedavg"),
    ("images", "model=cnn strategy=clip21_sgd2m"),
    ("images", f"model=cnn {ROWS}"),
    ("images", f"model=cnn strategy=fedavg data.transform={__name__}.FLIP"),
    ("tokens", f"model=transformer {ROWS}"),
    ("tokens", "model=lstm strategy=fedavg"),
    ("tokens", "model=transformer strategy=fedavg"),
]


@pytest.mark.parametrize(("kind", "method"), CASES)
def test_the_gpu_gives_the_cpus_result_and_repeats_itself(run, tmp_path, capsys, kind, method):
    rng = np.random.default_rng(0)
    x = (
        rng.random((96, 1, 28, 28), np.float32)
        if kind == "images"
        else rng.integers(30, size=(96, 8))
    )
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(96) % 3, client=np.arange(96) // 16)
    words = f"data=npz data.path={tmp_path}/data.npz {method} rounds=2"
    paths = []
    results = []
    for device in ("cpu", "cuda", "cuda"):
        results.append(run(words, f"device={device}"))
        said = capsys.readouterr().err.splitlines()
        paths.append([line for line in said if line.startswith("Training")])
    assert paths[0] == paths[1] != []
    assert_same_model(results[0], results[1], 1e-4)
    assert_same_model(results[1], results[2], 0)
