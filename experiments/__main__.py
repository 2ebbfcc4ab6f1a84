"""Run the experiment that a config names: `python -m experiments configs/tour.toml`."""

import argparse
import importlib
from pathlib import Path

from experiments.config import (
    ConfigError,
    apply_override,
    convert_value,
    format_suggestion,
    parse_override_value,
    parse_overrides,
    read_toml,
)

# The module for each value of a config's `experiment` key.
EXPERIMENTS = {
    "tour": "experiments.textbook.tour",
    "local_optima": "experiments.textbook.local_optima",
    "kmeans_failures": "experiments.textbook.kmeans_failures",
    "elbo": "experiments.textbook.elbo",
    "few_rows": "experiments.textbook.few_rows",
    "compression": "experiments.textbook.compression",
    "cocktail_party": "experiments.textbook.cocktail_party",
    "ica_ascent": "experiments.textbook.ica_ascent",
    "gaussian_sources": "experiments.textbook.gaussian_sources",
    "end_to_end": "experiments.textbook.end_to_end",
    "benchmark": "experiments.benchmarks.benchmark",
    "width": "experiments.benchmarks.api_benchmark",
    "workflow": "experiments.benchmarks.workflow",
    "optima": "experiments.benchmarks.optima",
    "recovery": "experiments.benchmarks.recovery",
    "gradient_cost": "experiments.benchmarks.gradient_cost",
    "online": "experiments.benchmarks.online",
    "larger_than_memory": "experiments.benchmarks.larger_than_memory",
    "compile_cost": "experiments.benchmarks.compile_cost",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("config", type=Path, help="a TOML file, such as configs/tour.toml")
    parser.add_argument(
        "overrides",
        nargs=argparse.REMAINDER,
        metavar="KEY=VALUE",
        help="such as seed=1, data=mine.npy, output=out, cases.0.k=8, --only lloyd gmm",
    )
    options = parser.parse_args(arguments)
    if {"-h", "--help"}.intersection(options.overrides):
        parser.parse_args(["--help"])
    try:
        _run_config(options.config, parse_overrides(options.overrides))
    except ValueError as error:
        parser.exit(2, f"{options.config}: {error}\n")


def _run_config(path: Path, overrides: dict[str, list[str]]) -> None:
    table = {"experiment": None, "output": f"results/{path.stem}"} | read_toml(path)
    for key in overrides.keys() & {"experiment", "output"}:
        table[key] = parse_override_value(str, overrides.pop(key), key)
    name = table.pop("experiment")
    output_directory = Path(convert_value(str, table.pop("output"), "output")).expanduser()
    if name is None and (hint := format_suggestion("experiment", table, "; is it {!r}?")):
        raise ConfigError(f"'experiment' is missing{hint}")
    if name not in (names := tuple(EXPERIMENTS)):
        hint = format_suggestion(str(name), names)
        raise ConfigError(f"'experiment' must be one of {names}, not {name!r}{hint}")
    try:
        from experiments.saving import run_and_save

        module = importlib.import_module(EXPERIMENTS[name])
    except ModuleNotFoundError as error:
        raise ConfigError(f'{error}; run pip install ".[experiments]"') from error
    for key, tokens in overrides.items():
        apply_override(module.Config, table, key, tokens)
    config = convert_value(module.Config, table)
    run_and_save(name, module.run, config, path, output_directory)


if __name__ == "__main__":
    from experiments.compilation import enable_persistent_cache

    enable_persistent_cache()
    main()
