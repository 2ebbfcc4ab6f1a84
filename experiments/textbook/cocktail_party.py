"""ICA recovers audio sources from microphones that each record a different mixture."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from experiments.config import ConfigError, PositiveFloat, PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records
from experiments.textbook.audio import (
    Audio,
    decode_wavs,
    encode_wav,
    normalize_peaks,
    read_files,
    synthesize_sources,
)
from experiments.textbook.common import (
    align_sources,
    count_sources,
    create_subplots,
    get_status_name,
    sample_mixing_matrix,
)
from jaxunsup import ica, plot

_MIN_SAMPLES = 100


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    seconds: PositiveFloat
    sample_rate: PositiveInt
    sources: list[Path] = dataclasses.field(default_factory=list)
    recordings: list[Path] = dataclasses.field(default_factory=list)
    data: Path | None = None


def run(config: Config) -> Findings:
    if sum(map(bool, (config.sources, config.recordings, config.data))) > 1:
        raise ConfigError("give only one of 'sources', 'recordings' and 'data'")
    rng, key = np.random.default_rng(config.seed), jax.random.key(config.seed)
    sources, files = None, {}
    if config.data:
        x = load_user_data(config.data, _MIN_SAMPLES, min_columns=2)
        rate = config.sample_rate
    elif config.recordings:
        x, rate = decode_wavs(read_files(config.recordings))
    else:
        sources, rate = _load_sources(config, rng)
        mixing = sample_mixing_matrix(rng, sources.shape[1])
        files = _encode_channels("mixture", sources / sources.std(0) @ mixing.T, rate)
        x, rate = decode_wavs(files)
        files |= _encode_channels("source", sources, rate)
    k = _count_audio_sources(x)

    print(f"Unmixing {k} sources from {len(x)} samples...", file=sys.stderr)
    fit = ica.fit(key, x, k)
    unmixed = np.asarray(ica.transform(fit.params, x), float)
    scores: dict[str, Any]
    if sources is None:
        scores = {
            "stability": np.asarray(ica.stability(key, fit.params, x)),
            "excess_kurtosis": np.mean((unmixed / unmixed.std(0)) ** 4, axis=0) - 3,
        }
    else:
        unmixed, correlations = align_sources(sources, unmixed)
        scores = {
            "best_microphone": np.abs(np.corrcoef(sources.T, x.T)[:k, k:]).max(1),
            "unmixed": correlations,
        }
        print("Correlations with each true source:\n")
    records = {str(j + 1): {name: scores[name][j] for name in scores} for j in range(k)}
    print_records("source", records, **dict.fromkeys(scores, ".4f"))

    signals = {} if sources is None else {"True sources": sources}
    signals |= {"Microphone signals": x, "Sources estimated by ICA": unmixed}
    return Findings(
        {"status": get_status_name(fit), "samples": len(x), "sample_rate": rate, **scores},
        {"sounds": _plot_waveforms(signals, rate)},
        files | _encode_channels("unmixed", unmixed, rate),
    )


def _load_sources(config: Config, rng: np.random.Generator) -> tuple[Audio, int]:
    """Read one source from each of several files, or from each channel of a single file."""
    if config.sources:
        files = read_files(config.sources)
        sources, rate = decode_wavs(files, mono=len(files) > 1)
    else:
        rate = config.sample_rate
        sources = synthesize_sources(rng, config.seconds, rate)
    if _count_audio_sources(sources) < sources.shape[1]:
        raise ConfigError("one of 'sources' is a copy or a mixture of the others")
    return sources, rate


def _count_audio_sources(audio: Audio) -> int:
    if len(audio) < _MIN_SAMPLES:
        raise ConfigError(f"{len(audio)} samples are too few; {_MIN_SAMPLES} are needed")
    return count_sources(audio)


def _encode_channels(prefix: str, audio: Audio, rate: int) -> dict[str, bytes]:
    channels = enumerate(normalize_peaks(audio).T, 1)
    return {f"{prefix}-{j}.wav": encode_wav(channel, rate) for j, channel in channels}


def _plot_waveforms(signals: dict[str, Audio], rate: int) -> Figure:
    max_channels = max(audio.shape[1] for audio in signals.values())
    height = np.clip(0.5 * max_channels, 3.8, 16)
    figure, axes = create_subplots(1, len(signals), (4.4, height))
    for ax, (title, audio) in zip(axes.flat, signals.items(), strict=True):
        names = map(str, range(1, audio.shape[1] + 1))  # The files are numbered from 1.
        plot.sources(audio, rate, names, ax=ax).set_title(title)
    return figure
