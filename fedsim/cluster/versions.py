"""What the server and the sites must have alike."""

from importlib.metadata import version


def versions() -> dict[str, str]:
    return {"fedsim": version("flwr-fedsim"), "Flower": version("flwr").rpartition(".")[0]}
