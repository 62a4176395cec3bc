"""Synthesizes sounds that are not speech, so that augmentation needs no noise recordings.

The order of the random draws is part of a trained result.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from voxmake.data.utterances import Waveform

# A sound is synthesized for this long and then repeated, which bounds its cost.
PERIOD_S = 4
# The level of the noise below any other sound, relative to that sound.
NOISE_FLOOR_DB_RANGE = (-80.0, -15.0)
LOW_PASS_PROBABILITY = 0.3
# Gives digital silence a finite level.
MIN_POWER = 1e-20


def synthesize_non_speech(
    sample_count: int, sample_rate: int, level_db: float, rng: np.random.Generator
) -> Waveform:
    """Return noise, hum, tones, music or impacts, whose level over `PERIOD_S` is `level_db`."""
    period = PERIOD_S * sample_rate
    sound = _synthesize_noise(period, sample_rate, rng)
    if synthesize := FOREGROUNDS[rng.integers(len(FOREGROUNDS))]:
        foreground = _apply_room_and_channel(synthesize(period, sample_rate, rng), sample_rate, rng)
        sound = scale_to_level(sound, rng.uniform(*NOISE_FLOOR_DB_RANGE)) + scale_to_level(foreground, 0)
    return np.resize(scale_to_level(sound, level_db), sample_count)


def measure_level_db(waveform: Waveform) -> float:
    """Return the mean power in dB, relative to an amplitude of 1."""
    return 10 * math.log10(max(float(np.square(waveform).mean()), MIN_POWER))


def scale_to_level(waveform: Waveform, level_db: float) -> Waveform:
    return waveform * np.float32(10 ** ((level_db - measure_level_db(waveform)) / 20))


def _apply_room_and_channel(sound: Waveform, sample_rate: int, rng: np.random.Generator) -> Waveform:
    """Add reverberation, and sometimes remove the upper band. The convolution is circular, like the sound."""
    tail_length = int(rng.uniform(0.1, 2) * sample_rate)
    response = rng.standard_normal(tail_length, np.float32) * _sample_envelope(tail_length, 7, rng)
    response *= 10 ** rng.uniform(-1.5, 0.3) / np.linalg.norm(response)
    response[0] = 1
    spectrum = np.fft.rfft(sound) * np.fft.rfft(response, len(sound))
    if rng.random() < LOW_PASS_PROBABILITY:
        spectrum[int(rng.uniform(0.3, 0.8) * len(spectrum)) :] *= 1e-4
    return np.fft.irfft(spectrum, len(sound)).astype(np.float32)


def _synthesize_noise(sample_count: int, sample_rate: int, rng: np.random.Generator) -> Waveform:
    """Return noise between white and brown, with random resonances and a slowly varying level."""
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / sample_rate).clip(min=50).astype(np.float32)
    amplitudes = frequencies_hz ** -rng.uniform(0, 1) * _sample_gain_curve(len(frequencies_hz), 12, rng)
    spectrum = rng.standard_normal(2 * len(amplitudes), np.float32).view(np.complex64) * amplitudes
    return np.fft.irfft(spectrum, sample_count).astype(np.float32) * _sample_gain_curve(sample_count, 8, rng)


def _synthesize_hum(sample_count: int, sample_rate: int, rng: np.random.Generator) -> Waveform:
    """Return the harmonics of a mains frequency or of a motor."""
    fundamental_hz = rng.choice([50, 60, int(rng.integers(30, 200))])
    return _synthesize_harmonics(fundamental_hz, _sample_cycle(40, rng), sample_count, sample_rate)


def _synthesize_tones(sample_count: int, sample_rate: int, rng: np.random.Generator) -> Waveform:
    """Return one or two sine waves, which are steady or beep."""
    times_s = np.arange(sample_count, dtype=np.float32) / sample_rate
    frequencies_hz = np.exp(rng.uniform(np.log(200), np.log(sample_rate / 2), (rng.integers(1, 3), 1)))
    tones: Waveform = np.sin(2 * np.pi * frequencies_hz * times_s).sum(0).astype(np.float32)
    if rng.random() < 0.5:
        return tones
    return tones * (times_s / rng.uniform(0.2, 2) % 1 < rng.uniform(0.2, 0.8))


def _synthesize_music(sample_count: int, sample_rate: int, rng: np.random.Generator) -> Waveform:
    """Return up to six voices of decaying notes, each with its own timbre, and sometimes percussion."""
    music = np.zeros(sample_count, np.float32)
    for _ in range(rng.integers(1, 7)):
        cycle, lowest_hz = _sample_cycle(int(rng.integers(2, 20)), rng), 55 * 2 ** rng.uniform(0, 3.5)
        note_length = int(rng.uniform(0.12, 1) * sample_rate)
        envelope = _sample_envelope(note_length, rng.uniform(0, 5), rng)
        notes = [
            _synthesize_harmonics(lowest_hz * 2 ** (semitones / 12), cycle, note_length, sample_rate)
            * envelope
            for semitones in rng.integers(0, 13, sample_count // note_length + 1)
        ]
        music += scale_to_level(np.concatenate(notes)[:sample_count], rng.uniform(-10, 0))
    if rng.random() < 0.5:
        music += scale_to_level(_synthesize_impacts(sample_count, sample_rate, rng), rng.uniform(-20, 0))
    return music


def _synthesize_impacts(sample_count: int, sample_rate: int, rng: np.random.Generator) -> Waveform:
    """Return decaying bursts of noise, from clicks to drum beats."""
    envelope = _sample_envelope(int(rng.uniform(0.15, 1.5) * sample_rate), 5 * 2 ** rng.uniform(0, 5), rng)
    return _synthesize_noise(sample_count, sample_rate, rng) * np.resize(envelope, sample_count)


def _synthesize_harmonics(
    fundamental_hz: float, cycle: Waveform, sample_count: int, sample_rate: int
) -> Waveform:
    """Repeat the wavetable `cycle` at `fundamental_hz`. Aliased harmonics only add to the variety."""
    positions = np.arange(sample_count) * (fundamental_hz * len(cycle) / sample_rate)
    return cycle[positions.astype(np.int64) % len(cycle)]


def _sample_cycle(harmonic_count: int, rng: np.random.Generator) -> Waveform:
    """Return one cycle of a wave whose harmonics have random, generally falling amplitudes."""
    amplitudes = rng.standard_normal(harmonic_count) / np.arange(1, harmonic_count + 1) ** rng.uniform(0.5, 2)
    return np.fft.irfft([0, *amplitudes], 4096).astype(np.float32)


def _sample_envelope(sample_count: int, decay_nats: float, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return gains that rise linearly within the first tenth, and decay by `decay_nats` in all."""
    positions = np.linspace(0, 1, sample_count, dtype=np.float32)
    attack = (positions / 10 ** rng.uniform(-3, -1)).clip(max=1)
    return attack * np.exp(-np.minimum(decay_nats * positions, 20))


def _sample_gain_curve(size: int, knot_count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return (size,) smooth gains within 13 dB of 1. Most curves are nearly flat."""
    knots = np.exp(rng.uniform(-1.5, 1.5, knot_count) * rng.random() ** 2)
    return np.interp(np.linspace(0, knot_count - 1, size), range(knot_count), knots).astype(np.float32)


# Equally likely. None leaves the noise alone.
FOREGROUNDS: tuple[Callable[[int, int, np.random.Generator], Waveform] | None, ...] = (
    *[None] * 4,
    _synthesize_hum,
    _synthesize_tones,
    *[_synthesize_music] * 5,
    _synthesize_impacts,
)
