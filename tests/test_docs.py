"""The manual's blocks run as they stand, outside the checkout, and its site builds.

A page runs from top to bottom, in a copy of the folder that the tutorial leaves. A block whose first line is
a comment with a file's name is saved as that file. One after `<!-- not run: REASON -->` is only parsed.
Lines that start LAMMPS run only where MLPOT_TEST_LAMMPS names one.
"""

import argparse
import ast
import importlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import jsonargparse
import matplotlib.pyplot as plt
import pytest

import mlpot
from mlpot.cli import main
from tests.adapters.lammps_runs import launch
from tests.helpers import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
TUTORIAL = "docs/tutorial.md"
NEEDS = {
    "docs/dgl.md": ["dgl"],
    "docs/other-engines.md": ["openmmml"],
    "docs/terms.md": ["torchpme", "dftd3"],
}
PUBLIC = ["", ".func", ".terms", ".testing", ".training", ".uncertainty", ".adapters.dgl"]


class Block(NamedTuple):
    language: str
    text: str
    runs: bool
    line: int


def blocks_of(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.finditer(r"(?ms)^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```$", text)
    blocks = [Block(each[2], each[3], not each[1], text.count("\n", 0, each.start(3))) for each in found]
    assert 2 * len(blocks) == text.count("```"), f"{page} has a block that this test does not see"
    assert {block.language for block in blocks} <= {"python", "sh", "yaml", "text", "xml"}
    return blocks


def commands_in(block):
    lines = block.text.replace("\\\n", " ").splitlines()
    return [(line, words) for line in lines if (words := shlex.split(line, comments=True))]


def run_command(line, words):
    if words[0] == "mlpot":
        # In this process, which has torch already. That is the same only if a shell would expand nothing.
        assert not re.search(r"[*?$~|&;<>{]", re.sub(r"'[^']*'|#.*", "", line)), line
        assert main(words[1:]) == 0, line
    elif words[0] != "lmp":
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-c", line], check=True, env=os.environ | {"PATH": path})
    elif os.environ.get("MLPOT_TEST_LAMMPS"):
        done = launch(1, *words, folder=Path.cwd())
        assert done.returncode == 0 and "Loop time" in done.stdout, done.stdout + done.stderr


@contextmanager
def working_in(folder):
    """As a script in that folder would. Afterwards its modules are forgotten, since pages share names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        # Only a checkout has these.
        for name in ("benchmarks", "calculators", "examples"):
            patch.setitem(sys.modules, name, None)
        try:
            yield
        finally:
            plt.close("all")
            for path in folder.glob("*.py"):
                sys.modules.pop(path.stem, None)


def run_page(page, folder):
    """Gives the names that its Python blocks have defined."""
    names = {}
    with working_in(folder):
        for block in (block for block in blocks_of(page) if block.runs):
            if file := re.match(r"# (\w+\.\w+)\n", block.text):
                Path(file[1]).write_text(block.text, encoding="utf-8")
                importlib.invalidate_caches()
            elif block.language == "python":
                # With the page's own line numbers, for tracebacks.
                exec(compile("\n" * block.line + block.text, ROOT / page, "exec"), names)
            elif block.language == "sh":
                for line, words in commands_in(block):
                    run_command(line, words)
    return names


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    return folder, run_page(TUTORIAL, folder)


def test_the_tutorial_does_what_it_says(tutorial):
    folder, names = tutorial
    pictures = re.findall(r"\]\(images/(.+?)\)", (ROOT / TUTORIAL).read_text(encoding="utf-8"))
    assert pictures and all((folder / name).exists() for name in pictures)
    formula = mlpot.evaluate(names["formula"].potential, names["test"])
    assert names["errors"].forces_rmse < formula.forces_rmse / 2
    assert names["relaxed"].cell.lengths() / 2 == pytest.approx(3.59, abs=0.01)


def has_blocks(page, runs):
    return any(block.runs == runs for block in blocks_of(page))


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL and has_blocks(page, True)])
def test_blocks_run(page, tutorial, tmp_path):
    for package in NEEDS.get(page, ()):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    if page != "README.md":
        shutil.copytree(tutorial[0], tmp_path, dirs_exist_ok=True)
    run_page(page, tmp_path)


class Parsed(BaseException):
    pass


def stopping_after(parse_args):
    def parse(parser, *arguments, **keywords):
        options = parse_args(parser, *arguments, **keywords)
        if parser.prog.startswith("mlpot "):
            raise Parsed
        return options

    return parse


@pytest.mark.parametrize("page", [page for page in PAGES if has_blocks(page, False)])
def test_blocks_that_cannot_run_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for parser in (argparse.ArgumentParser, jsonargparse.ArgumentParser):
        monkeypatch.setattr(parser, "parse_args", stopping_after(parser.parse_args))
    for block in (block for block in blocks_of(page) if not block.runs):
        if block.language == "python":
            ast.parse(block.text)
            continue
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for _, words in commands_in(block):
            if "mlpot" in words:
                with pytest.raises(Parsed):
                    main(words[words.index("mlpot") + 1 :])
            elif words[0] == "python":
                assert Path(f"{words[2].replace('.', '/')}.py" if words[1] == "-m" else words[1]).exists()


def test_the_site_builds_with_its_equations_and_the_public_names(tmp_path):
    pytest.importorskip("mkdocs")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT, check=True)
    theory, reference = ((tmp_path / f"{name}.html").read_text("utf-8") for name in ("theory", "reference"))
    for page in (theory, reference):
        article = re.search(r"(?s)<article.*</article>", page)[0]
        # What is not understood stays as it was written, or as Markdown's own placeholder for an escape.
        assert "<math" in article and not re.findall(r".{0,20}(?:[$\\]|klzzwxh).{0,20}", article)

    modules = [importlib.import_module(f"mlpot{name}") for name in PUBLIC]
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    calculators = (ROOT / "mlpot/calculators").glob("[a-z]*.py")
    public |= {f"mlpot.calculators.{path.stem}" for path in calculators}
    functions_and_classes = reference.partition('<h2 id="returned-objects"')[0]
    assert set(re.findall(r'<h3 id="(mlpot[\w.]+)"', functions_and_classes)) == public
