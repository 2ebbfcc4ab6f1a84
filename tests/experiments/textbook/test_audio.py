"""Decoding WAV files, and the errors for invalid ones."""

import io
import wave
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile

from experiments.textbook.audio import decode_wavs
from tests.experiments.helpers import X


def encode_wav(samples, width, rate=8000):
    """Encode integers with the `wave` module, independently of SciPy's decoder."""
    file = io.BytesIO()
    if width is float:
        wavfile.write(file, rate, samples.astype(np.float32))
        return file.getvalue()
    integers = np.round(samples * 2.0 ** (8 * width - 1) + 128 * (width == 1)).astype("<i4")
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        writer.writeframes(integers.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())
    return file.getvalue()


MONO_WAV = encode_wav(np.tanh(X[:, 1:2]) / 2, 2)


def set_wav_sizes(content, riff_size, data_size):
    riff, data = (size.to_bytes(4, "little") for size in (riff_size, data_size))
    return content[:4] + riff + content[8:40] + data + content[44:]


def test_piped_wav_is_read_to_end():
    piped = set_wav_sizes(MONO_WAV, 2**32 - 1, 2**32 - 1)
    assert_array_equal(*(decode_wavs({"a": content})[0] for content in (piped, MONO_WAV)))


@pytest.mark.parametrize("width", [1, 2, 3, 4, float], ids=str)
def test_wavs_of_any_bit_depth_and_length_are_stacked(width, capsys):
    x = 0.9 * np.tanh(X)
    files = {"stereo": encode_wav(x[:, :2], width), "mono": encode_wav(x[:150, 2:], 2)}
    audio, rate = decode_wavs(files)
    assert rate == 8000
    assert_allclose(audio, x[:150], atol=2**-8 if width == 1 else 2**-16)
    assert "150 of 200 samples" in capsys.readouterr().out
    assert_allclose(decode_wavs(files, mono=True)[0][:, 0], audio[:, :2].mean(1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_wav(np.tanh(X[:, 1:2]), 2, 44100), "b.wav has 44100 Hz"),
        (encode_wav(0 * X[:, :1], 2), "b.wav has a silent channel"),
        (encode_wav(X[:, :1], float), "two or more channels that differ"),
        (encode_wav(X[:9, 1:2], float), "9 samples are too few"),
        (b"ID3 and so on", "b.wav is not a WAV file"),
        (encode_wav(X, float)[:30], "b.wav is truncated"),
        (MONO_WAV[:-100], "b.wav is truncated: its header declares 400 bytes"),
        (set_wav_sizes(MONO_WAV[:-100], 336, 400), "b.wav is truncated"),
        (set_wav_sizes(MONO_WAV, 0, 0), "b.wav is unfinished"),
        (set_wav_sizes(MONO_WAV, 36, 0), "b.wav is unfinished"),
    ],
    ids=range(10),
)
def test_invalid_recording_reports_cause(content, message, run_expecting_error):
    Path("a.wav").write_bytes(encode_wav(X[:, :1], float))
    Path("b.wav").write_bytes(content)
    assert message in run_expecting_error(
        "cocktail-party", "--recordings", "a.wav", "b.wav"
    )
