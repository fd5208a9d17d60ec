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
    "density": {"core", "distributions"},
    "laplace": {"core", "density"},
    "chains": {"core", "density", "laplace"},
    "guides": {"core", "density", "laplace"},
    "svi": {"core", "density", "laplace", "guides"},
    "analysis": {"core", "density", "laplace", "guides", "chains"},
}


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


def test_private_names_are_used_in_one_file():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "core" / "compat.py"}:
        names = re.findall(
            r"^from (jax\._src|jax\.core|numpyro\.\S+ import .*\b_)", path.read_text(), re.M
        )
        assert not names, path


def test_the_dependencies_are_what_is_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"\w+", line)[0] for line in project["dependencies"]}
    used = {parts[0] for parts in imports(PACKAGE)} - sys.stdlib_module_names
    # ArviZ brings arviz_stats.
    assert used - declared == {"numpyro_yoaso", "arviz_stats"}
    assert declared - used == {"arviz", "h5netcdf", "h5py"}  # ArviZ saves with the last two
