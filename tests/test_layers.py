"""Imports run one way, down the table of layers in docs/architecture.md, as each package's docstring says."""

import ast
import re

import pytest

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


def files_by_part():
    parts = {path.stem: path for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))}
    return {name: sorted(path.rglob("*.py")) if path.is_dir() else [path] for name, path in parts.items()}


def allowed_for(part):
    """What a package's docstring says that it may import. A single module may import all that is below."""
    order, first = documented_order(), PACKAGE / part / "__init__.py"
    below = order[order.index(part) + 1 :]
    if not first.exists():
        return below
    text = ast.get_docstring(ast.parse(first.read_text(encoding="utf-8")))
    named = re.findall(r"`(\w+)`", text.partition("It may import")[2])
    assert set(named) <= set(below), f"{part} names a part that is not below it"
    return named


def test_the_table_has_every_part():
    assert sorted(documented_order()) == sorted(name for name, files in files_by_part().items() if files)


@pytest.mark.parametrize("part", documented_order())
def test_a_part_imports_only_what_it_may(part):
    allowed = {part, *allowed_for(part)}
    others = [
        f"{path.relative_to(ROOT)} imports {other}"
        for path in files_by_part()[part]
        for other in imported_parts(ast.parse(path.read_text(encoding="utf-8")))
        if other not in allowed
    ]
    assert not others
