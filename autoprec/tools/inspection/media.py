"""Images and sound to measure on: a user's files, or made here so that the package needs to carry none."""

from __future__ import annotations

import dataclasses
import importlib
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from autoprec.core.console import explained
from autoprec.errors import AutoPrecError

IMAGE, AUDIO = "image", "audio"

_SUFFIXES = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"), IMAGE),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"), AUDIO),
}
_LONGEST_SECONDS = 10
_MADE_SECONDS = 4
_MADE_PIXELS = 256


@dataclasses.dataclass(frozen=True)
class Media:
    """One image or recording."""

    kind: str
    name: str
    content: Path | bytes

    def open(self) -> Any:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")


def kind_of(name: str) -> str | None:
    """`IMAGE` or `AUDIO`, by a file's suffix."""
    return _SUFFIXES.get(Path(name).suffix.lower())


def image(media: Media | None, seed: int) -> Any:
    """The user's picture in RGB, or a made one."""
    pillow = _library("PIL.Image", "pillow", "images")
    if media is None:
        return pillow.fromarray(_made_pixels(np.random.default_rng(seed)))
    with explained(f"cannot read the image {media.name}"), media.open() as file:
        return pillow.open(file).convert("RGB")


def sound(media: Media | None, seed: int, rate: int) -> np.ndarray:
    """The start of the user's recording, in one channel at this sampling rate, or a made one."""
    if media is None:
        return _made_speech(np.random.default_rng(seed), rate)
    from scipy.signal import resample_poly

    soundfile = _library("soundfile", "soundfile", "audio files")
    with (
        explained(f"cannot read the recording {media.name}"),
        media.open() as file,
        soundfile.SoundFile(file) as opened,
    ):
        own_rate = opened.samplerate
        samples = opened.read(_LONGEST_SECONDS * own_rate, dtype="float32", always_2d=True).mean(axis=1)
    if not len(samples):
        raise AutoPrecError(f"the recording {media.name} is empty. Remove it.")
    return resample_poly(samples, rate, own_rate).astype(np.float32)


def _library(module: str, package: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    # soundfile raises OSError where its C library is missing.
    except (ImportError, OSError):
        raise AutoPrecError(f"{what} need the {package} package. Install it with: pip install {package}") from None


def _made_pixels(random: np.random.Generator) -> np.ndarray:
    """Soft clouds of colour with a few flat shapes on them: a photograph has both, and noise has neither."""
    frequencies = np.hypot(*np.meshgrid(np.fft.rfftfreq(_MADE_PIXELS), np.fft.fftfreq(_MADE_PIXELS)))
    noise = random.normal(size=(3, _MADE_PIXELS, _MADE_PIXELS)) + 2 * random.normal(size=(_MADE_PIXELS, _MADE_PIXELS))
    clouds = np.fft.irfft2(np.fft.rfft2(noise) / (frequencies + 0.005) ** 1.3)
    pixels = np.moveaxis(0.5 + 0.2 * clouds / clouds.std(), 0, -1)
    rows, columns = np.indices((_MADE_PIXELS, _MADE_PIXELS)) / _MADE_PIXELS
    for roundness in (1, 2, 2, 8, 8):
        row, column, radius = random.uniform((0, 0, 0.05), (1, 1, 0.25))
        inside = abs(rows - row) ** roundness + abs(columns - column) ** roundness < radius**roundness
        pixels[inside] = 0.8 * random.uniform(size=3) + 0.2 * pixels[inside]
    return (255 * pixels.clip(0, 1)).astype(np.uint8)


def _made_speech(random: np.random.Generator, rate: int) -> np.ndarray:
    """Syllables of vowel-like tones, with pauses and a little hiss."""
    time = np.arange(rate // 4) / rate
    syllables = []
    for _ in range(4 * _MADE_SECONDS):
        pitch, *formants = random.uniform((90, 300, 900, 2300), (240, 800, 2200, 3200))
        overtones = pitch * np.arange(1, int(min(4000, rate / 2) / pitch))[:, None]
        strengths = sum(1 / (1 + ((overtones - formant) / 100) ** 2) for formant in formants)
        voice = (strengths * np.sin(2 * math.pi * overtones * time)).sum(axis=0) * np.hanning(len(time))
        syllables.append(voice * (random.uniform() > 0.2))
    wave = np.concatenate(syllables)
    return (0.4 * wave / (abs(wave).max() or 1) + random.normal(scale=0.003, size=len(wave))).astype(np.float32)
