"""The import rules. strategies/ and clients/ import the core and, relatively, their own siblings.

The core reaches them only through a config's `_target_`.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

HALVES = ("strategies", "clients")


def violations(root: Path) -> Iterator[str]:
    for package in ("fedsim", *HALVES):
        for file in sorted((root / package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom) and not _allowed(node, package):
                    yield f"{file.relative_to(root)}:{node.lineno}: {ast.unparse(node)}"


def _allowed(node: ast.Import | ast.ImportFrom, package: str) -> bool:
    if isinstance(node, ast.ImportFrom) and node.level:
        return package in HALVES and node.level == 1
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    names = [(prefix + alias.name).removeprefix("fedsim.") for alias in node.names]
    return not any(name.split(".")[0] in HALVES for name in names)


if __name__ == "__main__":
    found = list(violations(Path(sys.argv[1] if sys.argv[1:] else ".")))
    print("\n".join(found) or "The import rules hold.")
    sys.exit(bool(found))
