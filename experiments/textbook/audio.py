"""Read and write WAV files, and synthesize test signals."""

import io
import struct
import warnings
from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy.io import wavfile

from experiments.config import ConfigError

Audio = Float[np.ndarray, "samples channels"]

_PEAK_AMPLITUDE = 0.9  # Relative to full scale. It leaves headroom for resampling.
# A program that writes to a pipe declares the largest size, unsigned or roughly signed.
_PLACEHOLDER_SIZES = range(2**31 - 2**16, 2**31 + 1)


def encode_wav(samples: Float[np.ndarray, " samples"], rate: int) -> bytes:
    """Encode `samples` between -1 and 1 as a 16-bit mono WAV file."""
    wavfile.write(file := io.BytesIO(), rate, np.round(samples * 32767).astype(np.int16))
    return file.getvalue()


def normalize_peaks(audio: Audio) -> Audio:
    """Center each channel, and scale its peak to `_PEAK_AMPLITUDE`."""
    centered = audio - audio.mean(0)
    peaks = np.abs(centered).max(0)
    return _PEAK_AMPLITUDE * centered / np.where(peaks > 0, peaks, 1)


def read_files(paths: list[Path]) -> dict[str, bytes]:
    if len(set(paths)) < len(paths):
        raise ConfigError("a WAV file is listed twice")
    try:
        return {str(path): path.read_bytes() for path in paths}
    except OSError as error:
        raise ConfigError(f"can't read {error.filename}: {error.strerror}") from error


def decode_wavs(files: dict[str, bytes], *, mono: bool = False) -> tuple[Audio, int]:
    """Return all the files' channels, truncated to the shortest, and the sample rate.

    With `mono`, the channels of each file are averaged.
    """
    signals, rates = zip(*(_decode_wav(*file) for file in files.items()), strict=True)
    if len(set(rates)) > 1:
        description = ", ".join(
            f"{n} has {r} Hz" for n, r in zip(files, rates, strict=True)
        )
        raise ConfigError(
            f"the sample rates differ: {description}; resample them to one rate"
        )
    min_length, max_length = min(map(len, signals)), max(map(len, signals))
    if min_length < max_length:
        print(f"Truncated to the shortest file: {min_length} of {max_length} samples.\n")
    truncated = [audio[:min_length] for audio in signals]
    truncated = [audio.mean(1, keepdims=True) for audio in truncated] if mono else truncated
    for name, audio in zip(files, truncated, strict=True):
        if not np.ptp(audio, axis=0).all():
            raise ConfigError(
                f"{name} has a silent channel in its first {min_length} samples"
            )
    return np.hstack(truncated), rates[0]


def _check_data_size(name: str, content: bytes) -> None:
    """Compare the data chunk's declared size with the file's, which SciPy does not."""
    if content[8:12] != b"WAVE":
        return
    size_format, offset = (">I" if content.startswith(b"RIFX") else "<I"), 12
    while offset + 8 <= len(content) and not content.startswith(b"data", offset):
        [size] = struct.unpack_from(size_format, content, offset + 4)
        offset += 8 + size + size % 2
    available_bytes = len(content) - offset - 8
    if available_bytes < 0:
        raise ConfigError(f"{name} is truncated: it ends before its samples begin")
    [declared_bytes] = struct.unpack_from(size_format, content, offset + 4)
    if content.startswith(b"RF64"):
        declared_bytes = int.from_bytes(content[28:36], "little")
    elif declared_bytes == 0xFFFFFFFF or declared_bytes in _PLACEHOLDER_SIZES:
        return
    if declared_bytes > available_bytes:
        raise ConfigError(
            f"{name} is truncated: its header declares {declared_bytes:,} bytes of "
            f"samples, but {available_bytes:,} follow; copy or export it again"
        )
    if available_bytes and (declared_bytes == 0 or content[4:8] == bytes(4)):
        raise ConfigError(
            f"{name} is unfinished: its header declares a size of 0, but "
            f"{available_bytes:,} bytes follow, as when a recorder is interrupted; "
            "export it again"
        )


def _decode_wav(name: str, content: bytes) -> tuple[Audio, int]:
    _check_data_size(name, content)
    try:
        # SciPy warns about each metadata chunk that it skips.
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            rate, samples = wavfile.read(io.BytesIO(content))
    except (ValueError, struct.error, UnboundLocalError, ZeroDivisionError) as error:
        raise ConfigError(f"{name} is not a WAV file of PCM or floats: {error}") from error
    if not samples.size or not np.isfinite(samples).all():
        raise ConfigError(f"{name} has no samples, or some that are NaN or inf")
    audio = samples.reshape(len(samples), -1).astype(float)
    if samples.dtype.kind != "f":
        # 8-bit samples are unsigned, and SciPy left-aligns 24-bit samples in 32 bits.
        audio = audio / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return audio, rate


def synthesize_sources(rng: np.random.Generator, seconds: float, rate: int) -> Audio:
    """Return a plucked tune and a drum (heavy-tailed), and a siren (light-tailed)."""
    time = np.arange(round(seconds * rate)) / rate
    note_index, note_time = np.divmod(time, 0.4)
    pitches = 220 * 2 ** (
        rng.choice([0, 2, 4, 7, 9, 12], int(note_index.max(initial=0)) + 1) / 12
    )
    phase = 2 * np.pi * pitches[note_index.astype(int)] * note_time
    tune = sum(np.sin(h * phase) * np.exp(-5 * h * note_time) / h for h in (1, 2, 3))
    drum = rng.normal(size=len(time)) * np.exp(-18 * (time % 0.55))
    siren = np.sin(2 * np.pi * 750 * time + 300 * np.sin(3 * time))
    return np.column_stack([tune, drum, siren * (1 + 0.25 * np.sin(3 * time))])
