"""A user's config files, in the working folder."""

from pathlib import Path


def write(name, text):
    Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
    Path("conf", name).write_bytes(text if isinstance(text, bytes) else text.encode())
