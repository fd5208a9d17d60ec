"""Imports go one way, and each third-party one is declared."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "numpyro_yoaso"
MAY_IMPORT = {
    "core": set(),
    "distributions": {"core"},
    "model": {"core", "distributions"},
    "guides": {"core", "model"},
    "objectives": {"core", "model"},
    "optim": {"core"},
    "fitting": {"core", "optim"},
    "posterior": {"core", "model", "guides"},
    "analysis": {"core", "model", "posterior"},
}
MAY_IMPORT["assembly"] = MAY_IMPORT.keys() - {"posterior", "analysis"}


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_folder_imports_only_what_it_may():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == MAY_IMPORT.keys()
    for folder, allowed in MAY_IMPORT.items():
        used = {parts[1] for parts in imports(PACKAGE / folder) if parts[0] == "numpyro_yoaso"}
        assert used <= allowed | {folder}, folder


def test_the_optimizers_know_nothing_of_numpyro():
    for folder in "optim", "fitting":
        assert "numpyro" not in {parts[0] for parts in imports(PACKAGE / folder)}


def test_the_dependencies_are_what_is_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"\w+", line)[0] for line in project["dependencies"]}
    used = {parts[0] for parts in imports(PACKAGE)} - sys.stdlib_module_names
    # funsor is needed only with NumPyro's own enumeration, and ArviZ 1.x brings arviz_stats.
    assert used - declared == {"numpyro_yoaso", "funsor", "arviz_stats"}
    assert declared - used == {"h5netcdf", "h5py"}  # which ArviZ 1.x saves with, but leaves out
