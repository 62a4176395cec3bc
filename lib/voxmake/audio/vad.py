"""Voice activity detection, with the weights of Silero VAD.

The `silero_vad` package is installed for its weights and never imported. Its import sets PyTorch's thread
count to 1, and its model is TorchScript, which takes one frame in each call and is deprecated.
"""

import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn
from torchaudio.functional import resample

from voxmake.audio.loudness import get_centered_windows
from voxmake.audio.recordings import Audio
from voxmake.utils.errors import UserError

WEIGHTS_PATH = "data/silero_vad_16k.safetensors"
SAMPLE_RATE = 16000
FRAME_SAMPLES = 512
FRAME_S = FRAME_SAMPLES / SAMPLE_RATE
# A frame is extended by the samples before it, and by the reflection of as many at its end.
CONTEXT_SAMPLES = 64
N_FFT = 256
SPECTRA_PER_FRAME = 4
CONVOLUTION_STRIDES = (1, 2, 2, 1)
# From a zero state, the detector takes the onset of music for speech. So it first runs on this many of the
# recording's frames, reversed in time.
WARM_UP_FRAMES = 32
# A whole number of frames at 16 kHz, and of samples at any rate.
BLOCK_S = 16
# The detector misses speech at very low levels. So each frame is amplified until the loudest frame within
# GAIN_RADIUS_FRAMES has at least this peak-to-peak amplitude.
MIN_AMPLITUDE = 0.1
GAIN_RADIUS_FRAMES = 50
MAX_GAIN = 1e5
# A span of at least twice this radius that is QUIET_RATIO times quieter gets a gain of its own, if it is
# MODULATION_RATIO times above the noise floor. That is a quiet speaker beside a loud one, and not a pause.
QUIET_RADIUS_FRAMES = 12
QUIET_RATIO, MODULATION_RATIO = 14.0, 6.0

LstmState = tuple[Tensor, Tensor]


class SpeechDetector(nn.Module):
    """Silero VAD's network, which here takes many frames in one call."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.layers = list(_convert_convolutions(weights))
        self.output_weight, self.output_bias = (
            weights["final_conv.weight"][0, :, 0],
            weights["final_conv.bias"],
        )
        # On the meta device, the initialization draws no random numbers.
        self.lstm = nn.LSTM(len(self.output_weight), len(self.output_weight), device="meta")
        lstm_weights = {
            key: weights[f"lstm_cell.{key.removesuffix('_l0')}"] for key in self.lstm.state_dict()
        }
        self.lstm.load_state_dict(lstm_weights, assign=True)
        self.window = torch.hann_window(N_FFT)

    def forward(self, frames: Tensor, state: LstmState | None) -> tuple[Tensor, LstmState]:
        """Map consecutive frames (T, CONTEXT_SAMPLES + FRAME_SAMPLES) to speech probabilities (T,)."""
        windows = F.pad(frames, (0, CONTEXT_SAMPLES), mode="reflect").unfold(1, N_FFT, N_FFT // 2)
        # NumPy's complex magnitude is ten times as fast as PyTorch's.
        x = torch.from_numpy(np.abs(torch.fft.rfft(windows * self.window).numpy())).flatten(1)
        for matrix, bias in self.layers:
            x = torch.addmm(bias, x, matrix).relu_()
        x, next_state = self.lstm(x, state)
        return (x.relu() @ self.output_weight + self.output_bias).sigmoid(), next_state


def _convert_convolutions(weights: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the matrix and bias that equal each convolution, on its input (length, channels) flattened.

    The inputs have at most four positions, for which one matrix product takes half the time.
    """
    length = SPECTRA_PER_FRAME
    for number, stride in enumerate(CONVOLUTION_STRIDES, start=1):
        kernel, bias = weights[f"conv{number}.weight"], weights[f"conv{number}.bias"]
        impulses = torch.eye(length * kernel.size(1)).unflatten(1, (length, -1))
        responses = F.conv1d(impulses.mT, kernel, stride=stride, padding=1).mT
        length = responses.size(1)
        yield responses.flatten(1), bias.repeat(length)


@functools.cache
def load_speech_detector() -> SpeechDetector:
    spec = importlib.util.find_spec("silero_vad")
    if not (spec and spec.origin and (path := Path(spec.origin).parent / WEIGHTS_PATH).exists()):
        raise UserError(f"silero_vad/{WEIGHTS_PATH} is missing. Run: pip install --upgrade silero-vad")
    return SpeechDetector(load_file(path)).eval()


@torch.inference_mode()
def compute_speech_probabilities(audio: Audio, sample_rate: int) -> NDArray[np.float32]:
    """Return the probability of speech in each frame of FRAME_S seconds.

    It runs on the CPU, so that a recording is split in the same way on every device.
    """
    detector, block_length = load_speech_detector(), BLOCK_S * sample_rate
    context, state = np.zeros(CONTEXT_SAMPLES, np.float32), None
    # This grows in place. A list of small arrays would pin the detector's freed memory between them.
    probabilities = bytearray()
    for start in range(0, len(audio), block_length):
        block = resample(torch.tensor(audio[start : start + block_length]), sample_rate, SAMPLE_RATE).numpy()
        samples = np.concatenate([context, block, np.zeros(-len(block) % FRAME_SAMPLES)], dtype=np.float32)
        context = samples[-CONTEXT_SAMPLES:]
        frames = torch.from_numpy(samples).unfold(0, CONTEXT_SAMPLES + FRAME_SAMPLES, FRAME_SAMPLES)
        frames = _amplify_quiet_frames(frames)
        if state is None:
            _, state = detector(frames[:WARM_UP_FRAMES].flip(0, 1), None)
        block_probabilities, state = detector(frames, state)
        probabilities += block_probabilities.numpy().tobytes()
    return np.frombuffer(probabilities, np.float32)


def _amplify_quiet_frames(frames: Tensor) -> Tensor:
    amplitudes = (frames.amax(1) - frames.amin(1)).numpy()
    # A click spans at most two frames.
    sustained = get_centered_windows(get_centered_windows(amplitudes, 1).min(1), 1).max(1)
    nearby = get_centered_windows(sustained, GAIN_RADIUS_FRAMES).max(1)
    # A morphological closing, which fills the shorter dips and keeps the edges of the others.
    local = get_centered_windows(
        get_centered_windows(sustained, QUIET_RADIUS_FRAMES).max(1), QUIET_RADIUS_FRAMES
    ).min(1)
    floors = get_centered_windows(np.where(amplitudes > 0, amplitudes, np.inf), GAIN_RADIUS_FRAMES).min(1)
    is_quiet_speech = (local * QUIET_RATIO < nearby) & (local > MODULATION_RATIO * floors)
    references = np.where(is_quiet_speech, local, nearby)
    gains = MIN_AMPLITUDE / references.clip(MIN_AMPLITUDE / MAX_GAIN, MIN_AMPLITUDE)
    # An amplified click would saturate the detector.
    gains = np.minimum(gains, np.maximum(1, 1 / amplitudes.clip(min=1 / MAX_GAIN)))
    return frames * torch.from_numpy(gains)[:, None]
