"""Run experiments as the command line does, and parse what they print."""

import numpy as np

from experiments.__main__ import EXPERIMENTS, main
from experiments.compilation import REPOSITORY_ROOT
from experiments.config import convert_value, read_toml

CONFIG_DIRECTORY = REPOSITORY_ROOT / "configs"
X = np.random.default_rng(0).laplace(size=(200, 3))


def run_config(name, *overrides):
    main([str(CONFIG_DIRECTORY / f"{name}.toml"), *overrides])


def load_config(module, name):
    table = read_toml(CONFIG_DIRECTORY / f"{name}.toml")
    assert module.__name__ == EXPERIMENTS[table.pop("experiment")]
    return convert_value(module.Config, table)


def parse_table_rows(output):
    """Return the cells of each Markdown table line after the first header."""
    lines = [line for line in output.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
