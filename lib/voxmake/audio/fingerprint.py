"""An acoustic fingerprint that survives lossy codecs, resampling, filtering and a change of level.

Each frame has a 32-bit code. As in Haitsma and Kalker's method, a bit says whether the level difference
between two adjacent bands rises or falls over time. About half of the bits agree between unrelated sounds.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from voxmake.audio.recordings import Audio

CODE_BITS = 32
HOP_S = 0.016
HOPS_PER_WINDOW = 4
# Within the telephone band. Speech codecs at low bit rates replace the detail above it with noise.
MIN_FREQUENCY_HZ, MAX_FREQUENCY_HZ = 300, 2600
# The bands are evenly spaced in the logarithm of the frequency plus this, as on the mel scale.
FREQUENCY_OFFSET_HZ = 700
# Band energies are smoothed over this many hops, so a copy that is offset by half a hop has similar ones.
SMOOTHING_HOPS = 7
# A bit compares the spectra that are this many hops apart.
DIFFERENCE_HOPS = 6
# The hops that a code covers after its first.
CONTEXT_HOPS = HOPS_PER_WINDOW - 1 + SMOOTHING_HOPS - 1 + DIFFERENCE_HOPS
# Unlike a logarithm, a root lets the louder bands and frames, which noise affects least, decide a bit.
ENERGY_EXPONENT = 0.25
WEAK_BIT_COUNT = 4
FRAMES_PER_ANCHOR = 8
FRAMES_PER_BLOCK = 512 * FRAMES_PER_ANCHOR

Codes = NDArray[np.uint32]
BIT_VALUES = np.uint32(1) << np.arange(CODE_BITS, dtype=np.uint32)


class Fingerprint(NamedTuple):
    codes: Codes  # (T,); 0 for digital silence
    weak_bits: Codes  # (T,) masks of the WEAK_BIT_COUNT bits that a copy is most likely to have inverted
    anchors: NDArray[np.uint32]  # of every FRAMES_PER_ANCHOR frames, the index of the most reliable one


def get_hop_length(sample_rate: int) -> int:
    """Frame `t` starts at the sample `t` times this."""
    return round(HOP_S * sample_rate)


def compute_fingerprint(audio: Audio, sample_rate: int) -> Fingerprint:
    """Read `audio` one block at a time. Audio that is shorter than one code's context has no frames."""
    hop_length = get_hop_length(sample_rate)
    frame_count = len(audio) // hop_length - CONTEXT_HOPS
    blocks = [Fingerprint(*np.zeros((3, 0), np.uint32))]
    for first_frame in range(0, frame_count, FRAMES_PER_BLOCK):
        end_hop = min(first_frame + FRAMES_PER_BLOCK, frame_count) + CONTEXT_HOPS
        differences = _compute_differences(
            audio[first_frame * hop_length : end_hop * hop_length], sample_rate
        )
        blocks.append(_quantize_differences(differences, first_frame))
    return Fingerprint(*map(np.concatenate, zip(*blocks, strict=True)))


def _compute_differences(samples: NDArray[np.float32], sample_rate: int) -> NDArray[np.float32]:
    """Return (T, CODE_BITS): the differences of the compressed band energies over both frequency and time."""
    hop_length = get_hop_length(sample_rate)
    window, filterbank = _create_filters(sample_rate)
    spectra = np.fft.rfft(sliding_window_view(samples, len(window))[::hop_length] * window)
    energies = np.square(np.abs(spectra[:, : len(filterbank)])) @ filterbank
    smoothed = sliding_window_view(energies, SMOOTHING_HOPS, axis=0) @ _create_hann_window(SMOOTHING_HOPS)
    slopes = np.diff(smoothed**ENERGY_EXPONENT, axis=1)
    return slopes[DIFFERENCE_HOPS:] - slopes[:-DIFFERENCE_HOPS]


def _quantize_differences(differences: NDArray[np.float32], first_frame: int) -> Fingerprint:
    magnitudes = np.abs(differences)
    bit_order = magnitudes.argsort(axis=1)
    # A lookup tries every value of the weak bits, so the next weakest ones decide whether it succeeds.
    reliabilities = np.take_along_axis(magnitudes, bit_order[:, : 2 * WEAK_BIT_COUNT], axis=1).sum(axis=1)
    groups = np.pad(reliabilities, (0, -len(reliabilities) % FRAMES_PER_ANCHOR)).reshape(
        -1, FRAMES_PER_ANCHOR
    )
    anchors = FRAMES_PER_ANCHOR * np.arange(len(groups)) + groups.argmax(axis=1)
    return Fingerprint(
        codes=(differences > 0) @ BIT_VALUES,
        weak_bits=BIT_VALUES[bit_order[:, :WEAK_BIT_COUNT]].sum(axis=1, dtype=np.uint32),
        anchors=(first_frame + anchors[reliabilities[anchors] > 0]).astype(np.uint32),
    )


@functools.cache
def _create_filters(sample_rate: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the analysis window, and the matrix that sums the lowest FFT bins into CODE_BITS + 1 bands."""
    window_length = HOPS_PER_WINDOW * get_hop_length(sample_rate)
    frequencies = np.fft.rfftfreq(window_length, 1 / sample_rate)
    limits = FREQUENCY_OFFSET_HZ + MIN_FREQUENCY_HZ, FREQUENCY_OFFSET_HZ + MAX_FREQUENCY_HZ
    edges = np.geomspace(*limits, CODE_BITS + 2) - FREQUENCY_OFFSET_HZ
    band_indices = np.searchsorted(edges, frequencies[frequencies < MAX_FREQUENCY_HZ]) - 1
    filterbank = band_indices[:, None] == np.arange(CODE_BITS + 1)
    return _create_hann_window(window_length), filterbank.astype(np.float32)


def _create_hann_window(length: int) -> NDArray[np.float32]:
    """Without the zeros at its ends."""
    return np.hanning(length + 2)[1:-1].astype(np.float32)
