"""Progress bars, Markdown tables, and the results that an experiment returns."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from matplotlib.figure import Figure
from tqdm import tqdm


@dataclasses.dataclass(frozen=True)
class Findings:
    """The return value of an experiment's `run`, which the runner saves.

    Attributes:
        results: The contents of results.json.
        figures: The figures by name. Each is saved as NAME.png.
        files: The contents of other files, by file name.
    """

    results: dict[str, Any]
    figures: dict[str, Figure] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)


def track_progress[T](items: Collection[T], title: str) -> Iterator[T]:
    """Yield `items` with a progress bar on stderr, which shows any string item."""
    with tqdm(total=len(items), desc=title) as bar:
        for item in items:
            if isinstance(item, str):
                bar.set_postfix_str(item)
            yield item
            bar.update()


def print_platform() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")


def format_milliseconds(seconds: float) -> str:
    """Format `seconds` as milliseconds, with at least three significant digits."""
    return f"{1000 * seconds:.3g}" if seconds < 0.1 else f"{1000 * seconds:.0f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a Markdown table with aligned columns."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def print_records(
    title: str, records: Mapping[str, Mapping[str, Any]], **formats: str
) -> None:
    """Print a row per record and a column per key. `formats` has format specs by key."""
    keys = list(dict.fromkeys(key for record in records.values() for key in record))

    def format_cell(record: Mapping[str, Any], key: str) -> str:
        value = record.get(key)
        if isinstance(value, str):
            return value
        if value is None or math.isnan(value):
            return "-"
        return format(value, formats.get(key, "d" if isinstance(value, int) else "z.4g"))

    print_table(
        [title, *(key.replace("_", " ") for key in keys)],
        [
            [name, *(format_cell(record, key) for key in keys)]
            for name, record in records.items()
        ],
    )
