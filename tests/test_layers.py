"""Imports run one way, down the table of layers in docs/architecture.md."""

import ast
import re

from tests.helpers import ROOT

PACKAGE = ROOT / "mlpot"


def documented_order():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = page.split("| Layer, from the top")[1].split("\n\n")[0].splitlines()[2:]
    return [name for row in rows for name in re.findall(r"`(\w+)(?:/|\.py)`", row.split("|")[1])]


def imported_parts(node):
    """Also within functions, but not for type checking alone."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), "relative imports would escape this test"
        for alias in node.names:
            words = [*filter(None, [getattr(node, "module", None)]), alias.name]
            yield from re.findall(r"^mlpot\.([a-z]\w*)", ".".join(words))
    for child in ast.iter_child_nodes(node):
        yield from imported_parts(child)


def test_each_part_imports_only_those_after_it():
    order = documented_order()
    files = [path for path in PACKAGE.rglob("*.py") if not path.relative_to(PACKAGE).parts[0].startswith("_")]
    parts = {path: path.relative_to(PACKAGE).with_suffix("").parts[0] for path in files}
    assert sorted(order) == sorted(set(parts.values()))
    upward = [
        f"{path.relative_to(ROOT)} imports {other}"
        for path, part in parts.items()
        for other in imported_parts(ast.parse(path.read_text(encoding="utf-8")))
        if other not in order[order.index(part) :]
    ]
    assert not upward
