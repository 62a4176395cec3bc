"""The interface of ESPnet's `CTCSegmentation`, on voxmake's aligner."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from voxmake.espnet.arguments import PRECISION_BY_DTYPE, resolve_bundle
from voxmake.inference.alignment.align import align_lines
from voxmake.inference.alignment.lines import read_lines
from voxmake.inference.alignment.result import Alignment
from voxmake.inference.alignment.token_spans import TokenAlignment, compute_min_window_mean
from voxmake.inference.inputs import AudioArray, AudioPath
from voxmake.inference.loaded_model import LoadedModel
from voxmake.models.bundle import Bundle
from voxmake.models.importers.loading import load_bundle
from voxmake.utils.devices import resolve_device
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)

# ESPnet's other arguments, with the values of each that are implemented.
SUPPORTED_VALUES = {
    "time_stamps": ("auto", "fixed"),
    "text_converter": ("tokenize", "classic"),
    "task_sym": ("<asr>",),
    "set_blank": (0,),
}
# The aligner knows each frame's time, sizes its own batches and search, and allows speech between lines.
IGNORED_ARGUMENTS = (
    "batch_size",
    "gratis_blank",
    "max_window_size",
    "min_window_size",
    "replace_spaces_with_blanks",
    "samples_to_frames_ratio",
)
# ESPnet's score for a segment of zero length.
NO_SCORE = -1e10
# ESPnet's entry in `state_list` for a frame in which no token starts.
SELF_TRANSITION = "ε"

# The start and the end in seconds, and the score.
ScoredSegment = tuple[float, float, float]


@dataclass
class Segmentation:
    """The fields of ESPnet's `CTCSegmentationTask` that are implemented. `str()` gives its printed form.

    Attributes:
        name: The recording's name.
        utt_ids: The utterances' ids, if the text was in Kaldi style.
        text: The utterances' texts.
        segments: Each utterance's start, end and score.
        timings: The start time of a start marker, and then of the tokens with a blank around each utterance.
        utt_begin_indices: The indices of those blanks in `timings`.
        char_probs: (T,) the log-probability of the path in each frame.
        state_list: For each frame, the token that starts there, `ε` within an utterance, or else "".
    """

    name: str
    utt_ids: list[str] | None
    text: list[str]
    segments: list[ScoredSegment]
    timings: NDArray[np.float64]
    utt_begin_indices: list[int]
    char_probs: NDArray[np.float32]
    state_list: list[str]
    print_confidence_score: bool = True
    print_utterance_text: bool = True

    def set(self, **values: object) -> None:
        """Update attributes. Unknown names are ignored, as in ESPnet."""
        vars(self).update({key: value for key, value in values.items() if key in vars(self)})

    def __str__(self) -> str:
        utterance_ids = self.utt_ids or [f"{self.name}_{index:04d}" for index in range(len(self.segments))]
        lines = []
        for utterance_id, text, (start, end, score) in zip(
            utterance_ids, self.text, self.segments, strict=True
        ):
            line = f"{utterance_id} {self.name} {start:.2f} {end:.2f}"
            if self.print_confidence_score:
                line += f" {score:.4f}"
            if self.print_utterance_text:
                line += f" {text}"
            lines.append(line + "\n")
        return "".join(lines)


class CTCSegmentation:
    """Aligns utterance texts to a recording, with ESPnet's arguments and result.

    Args:
        asr_train_config: The model's `config.yaml`.
        asr_model_file: The model's weights.
        fs: The sample rate of the arrays to align, in hertz.
        ngpu: 0 for the CPU or 1 for a GPU, unless `device` is given.
        s2t_train_config: In place of `asr_train_config`, for an OWSM-CTC model.
        s2t_model_file: In place of `asr_model_file`, for an OWSM-CTC model.
        device: `cpu`, `cuda` or `cuda:N`.
        dtype: `float32`, `bfloat16` or `float16`.
        lang_sym: For an OWSM-CTC model: the language token. The default is `<eng>`, if the model has it.
        context_len_in_secs: For an OWSM-CTC model: the context at each end of a window.
        **other_arguments: As for `set_config`.
    """

    def __init__(
        self,
        asr_train_config: str | Path | Bundle | None = None,
        asr_model_file: str | Path | None = None,
        fs: int = 16000,
        ngpu: int = 0,
        *,
        s2t_train_config: str | Path | None = None,
        s2t_model_file: str | Path | None = None,
        device: str | None = None,
        dtype: str = "float32",
        lang_sym: str | None = None,
        context_len_in_secs: float | None = None,
        **other_arguments: Any,
    ) -> None:
        if dtype not in PRECISION_BY_DTYPE or ngpu > 1:
            raise UserError(f"voxmake's CTCSegmentation does not implement dtype={dtype!r} on ngpu={ngpu}.")
        self.fs, self.kaldi_style_text, self.scoring_length = fs, True, 30
        self.set_config(**other_arguments)
        bundle = resolve_bundle(asr_train_config or s2t_train_config, asr_model_file or s2t_model_file)
        torch_device = resolve_device(device or ("cuda" if ngpu else "cpu"))
        self._loaded = LoadedModel.from_bundle(bundle, torch_device, PRECISION_BY_DTYPE[dtype])
        self._context_s = context_len_in_secs
        has_english = self._loaded.is_multitask and "<eng>" in bundle.tokenizer.symbols
        self._language = lang_sym or ("<eng>" if has_english else None)
        self._loaded.create_prompt(self._language)  # raises now for a language that the model lacks

    @classmethod
    def from_pretrained(cls, model_tag: str | Path | None = None, **kwargs: Any) -> Self:
        """`model_tag` is any model that `voxmake.load` takes. `kwargs` go to the constructor."""
        return cls(load_bundle(model_tag), **kwargs) if model_tag else cls(**kwargs)

    def set_config(self, **options: Any) -> None:
        """Set `fs`, `kaldi_style_text` or `scoring_length`, in frames.

        ESPnet's other options have no effect. A value that is not implemented raises UserError.
        """
        for name, value in options.items():
            if name == "kaldi_style_text" or (name in ("fs", "scoring_length") and value > 0):
                setattr(self, name, value)
            elif name not in IGNORED_ARGUMENTS and value not in SUPPORTED_VALUES.get(name, ()):
                raise UserError(f"voxmake's CTCSegmentation does not implement {name}={value!r}.")

    def __call__(
        self,
        speech: AudioArray | AudioPath,
        text: str | Sequence[str],
        fs: int | None = None,
        name: str | None = None,
    ) -> Segmentation:
        """Align `text` to `speech`.

        Args:
            speech: One recording: (samples,), or the path of an audio file.
            text: One utterance a line, as a string or a list. With `kaldi_style_text`, its id is first.
            fs: The sample rate of `speech`, which also holds for later calls.
            name: The recording's name in the result.

        Returns:
            The segments. An utterance that cannot be aligned is logged, and gets one of zero length.
        """
        if fs is not None:
            self.set_config(fs=fs)
        name = name or "utt"
        texts = [line for line in (text.splitlines() if isinstance(text, str) else text) if line.strip()]
        utterance_ids = None
        if self.kaldi_style_text:
            split_lines = [line.split(maxsplit=1) for line in texts]
            pairs = [fields for fields in split_lines if len(fields) == 2]
            utterance_ids, texts = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        lines = read_lines([line.replace("<unk>", " ") for line in texts], name)
        alignment, token_alignment = align_lines(
            self._loaded,
            speech,
            lines,
            sample_rate=round(self.fs),
            language=self._language,
            context_s=self._context_s,
        )
        for failure in alignment.failures:
            log.warning("%s", failure)
        segments = self._score_segments([line.id for line in lines], alignment, token_alignment)
        timings, begin_indices = _compute_timings(token_alignment, segments)
        states = self._list_states(token_alignment)
        return Segmentation(
            name, utterance_ids, texts, segments, timings, begin_indices, token_alignment.log_probs, states
        )

    def _score_segments(
        self, line_ids: list[str], alignment: Alignment, token_alignment: TokenAlignment
    ) -> list[ScoredSegment]:
        """Scores include pauses, as ESPnet's do, so that its users' thresholds keep their meaning."""
        segment_by_id = {segment.id: segment for segment in alignment}
        posteriors = token_alignment.posteriors
        scored_segments, previous_end = [], 0.0
        for line_id in line_ids:
            if segment := segment_by_id.get(line_id):
                start_frame, end_frame = posteriors.start_times.searchsorted(
                    [segment.start - posteriors.frame_s, segment.end]
                )
                score = compute_min_window_mean(
                    token_alignment.log_probs[start_frame:end_frame], self.scoring_length
                )
                scored_segments.append((segment.start, segment.end, score))
                previous_end = segment.end
            else:
                scored_segments.append((previous_end, previous_end, NO_SCORE))
        return scored_segments

    def _list_states(self, token_alignment: TokenAlignment) -> list[str]:
        targets = token_alignment.targets
        states = np.full(len(token_alignment.posteriors), "", object)
        for word_offsets in targets.word_offsets:
            if frames := token_alignment.get_frames(word_offsets[0], word_offsets[-1]):
                states[frames] = SELF_TRANSITION
        is_aligned = token_alignment.end_frames > token_alignment.start_frames
        token_texts = map(self._loaded.bundle.tokenizer.get_piece, targets.tokens[is_aligned].tolist())
        states[token_alignment.start_frames[is_aligned]] = list(token_texts)
        return states.tolist()


def _compute_timings(
    token_alignment: TokenAlignment, segments: list[ScoredSegment]
) -> tuple[NDArray[np.float64], list[int]]:
    """`Segmentation.timings` and `Segmentation.utt_begin_indices`."""
    token_times = np.append(token_alignment.posteriors.start_times, np.inf)[token_alignment.start_frames]
    timings, begin_indices = [0.0], []
    for word_offsets, (start, end, _) in zip(token_alignment.targets.word_offsets, segments, strict=True):
        begin_indices.append(len(timings))
        timings += [start, *token_times[word_offsets[0] : word_offsets[-1]].clip(start, end)]
    return np.array([*timings, segments[-1][1]]), [*begin_indices, len(timings)]
