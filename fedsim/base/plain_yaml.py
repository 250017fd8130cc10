"""Safe YAML through libyaml, which is several times as fast as PyYAML's own Python."""

from contextlib import suppress
from typing import Any

import yaml

STYLE: dict[str, Any] = {"sort_keys": False, "allow_unicode": True}


# Only the Python halves take a file's name that is not valid Unicode.
def dump(tree: Any) -> str:
    if yaml.__with_libyaml__:
        with suppress(UnicodeError):
            return yaml.dump(tree, Dumper=yaml.CSafeDumper, **STYLE)
    return yaml.safe_dump(tree, **STYLE)


def load(text: str) -> Any:
    if yaml.__with_libyaml__:
        with suppress(yaml.YAMLError):
            return yaml.load(text, yaml.CSafeLoader)
    return yaml.safe_load(text)
