"""The interface of `espnet2.bin.s2t_inference_ctc`, for OWSM-CTC, on voxmake's searches."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxmake.config.decoding import DecodeSettings
from voxmake.espnet.arguments import (
    PRECISION_BY_DTYPE,
    Hypothesis,
    check_arguments,
    convert_speech,
    resolve_bundle,
)
from voxmake.inference.batch_size import DEFAULT_BATCH_S
from voxmake.inference.chunking import InputRecording, create_chunker
from voxmake.inference.decode import DecodeOptions, run_search
from voxmake.inference.encoder_outputs import EncodedBatch, iter_encoder_outputs
from voxmake.inference.inputs import AudioArray, AudioPath, AudioSource, open_inputs
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.multitask import iter_multitask_transcripts
from voxmake.inference.options import resolve_decode_settings
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.inference.transcript import Transcript
from voxmake.models.bundle import Bundle
from voxmake.models.importers.espnet.convert import OWSM_FINAL_TOKENS, get_token_list
from voxmake.models.importers.loading import load_bundle
from voxmake.models.nn.asr_model import BLANK
from voxmake.text.tokenizer import SYMBOL_PATTERN
from voxmake.utils.devices import resolve_device
from voxmake.utils.errors import UserError

# The text, tokens and token ids with special tokens; the text without them; and a beam search's hypothesis.
Result = tuple[str, list[str], list[int], str, Hypothesis | None]
# The tokens of each intermediate CTC block's best path, by block.
LayerTokens = dict[int, list[str]]
# The n-best list, or with `generate_interctc_outputs` that and the intermediate blocks' tokens.
Output = list[Result] | tuple[list[Result], LayerTokens]
# The text that precedes the audio, or its token ids.
PreviousText = str | Sequence[int] | NDArray[np.integer] | Tensor | None

SOS_AND_EOS = OWSM_FINAL_TOKENS[:2]


class Speech2Text:
    """CTC prefix search with an OWSM-CTC model. `voxmake.espnet.Speech2Text` creates it for such a model.

    Unlike ESPnet's class, it pads a short input to the window, and decodes a long one as `decode_long` does.
    The arguments that are not listed here are those of `voxmake.espnet.Speech2Text`.

    Args:
        s2t_train_config: The model's `config.yaml`.
        s2t_model_file: The model's weights.
        lang_sym: The default language token, such as `<eng>`, or `<nolang>` to identify the language.
        task_sym: The default task token, such as `<asr>` or `<st_deu>`.
        generate_interctc_outputs: Whether a call also returns the tokens of the intermediate CTC blocks.
    """

    lang_sym = "<eng>"

    def __init__(
        self,
        s2t_train_config: str | Path | Bundle,
        s2t_model_file: str | Path | None = None,
        *,
        lm_train_config: str | Path | None = None,
        lm_file: str | Path | None = None,
        bpemodel: str | Path | None = None,
        device: str = "cpu",
        dtype: str = "float32",
        beam_size: int = 5,
        lm_weight: float = 0.0,
        penalty: float = 0.0,
        maxlenratio: float = 0.0,
        minlenratio: float = 0.0,
        nbest: int = 1,
        lang_sym: str | None = None,
        task_sym: str = "<asr>",
        generate_interctc_outputs: bool = False,
        **other_arguments: object,
    ) -> None:
        # These have no effect, since the model has no decoder and the batches are formed internally.
        ignored = ("ctc_weight", "use_flash_attn", "batch_size", "token_type")
        check_arguments(other_arguments, dtype, nbest, ignored)
        bundle = resolve_bundle(s2t_train_config, s2t_model_file, bpemodel, lm_train_config, lm_file)
        self._loaded = LoadedModel.from_bundle(bundle, resolve_device(device), PRECISION_BY_DTYPE[dtype])
        if not self._loaded.special_tokens:
            raise UserError("This is not an OWSM-CTC model. Use voxmake.espnet.Speech2Text for it.")
        self._special_tokens = self._loaded.special_tokens
        self._options = DecodeOptions(nbest)
        overrides = {
            "search": "prefix",
            "beam": beam_size,
            "lm_weight": lm_weight if bundle.lm else 0.0,
            "length_bonus": penalty,
            "max_length_ratio": maxlenratio,
            "min_length_ratio": minlenratio,
        }
        self._settings = resolve_decode_settings(self._loaded, overrides)
        self.lang_sym, self.task_sym = lang_sym or self.lang_sym, task_sym
        self.generate_interctc_outputs = generate_interctc_outputs
        self.token_list = [*get_token_list(bundle.tokenizer)[:-1], OWSM_FINAL_TOKENS[-1]]

    @classmethod
    def from_pretrained(cls, model_tag: str | Path | None = None, **kwargs: Any) -> Self:
        """`model_tag` is any model that `voxmake.load` takes. `kwargs` go to the constructor."""
        return cls(load_bundle(model_tag), **kwargs) if model_tag else cls(**kwargs)

    def __call__(
        self,
        speech: AudioArray,
        text_prev: PreviousText = None,
        lang_sym: str | None = None,
        task_sym: str | None = None,
    ) -> Output:
        """Decode `speech`, (samples,) at the model's sample rate, by prefix search.

        Args:
            speech: One recording. If it is longer than the model's window, the search is greedy.
            text_prev: The text that precedes it, or that text's token ids.
            lang_sym: Overrides the constructor's.
            task_sym: Overrides the constructor's.

        Returns:
            The n-best list of (text, tokens, token ids, text without special tokens, hypothesis). With
            `generate_interctc_outputs`, a pair of that and each intermediate block's tokens.
        """
        return self._decode(speech, self._create_prompt(text_prev, lang_sym, task_sym), self._settings)

    def best_path(
        self,
        speech: AudioArray,
        text_prev: PreviousText = None,
        lang_sym: str | None = None,
        task_sym: str | None = None,
    ) -> Output:
        """As `__call__`, by greedy search. The one result's hypothesis is None."""
        prompt = self._create_prompt(text_prev, lang_sym, task_sym)
        return self._decode(speech, prompt, DecodeSettings(search="greedy"))

    def decode_long(
        self,
        speech: AudioArray | AudioPath,
        batch_size: int = 1,
        context_len_in_secs: float | None = None,
        lang_sym: str | None = None,
        task_sym: str | None = None,
    ) -> list[tuple[float, float, str]]:
        """Decode a recording of any length by greedy search, in overlapping windows.

        Args:
            speech: An array at the model's sample rate, or the path of an audio file.
            batch_size: The number of windows in a batch.
            context_len_in_secs: The context at each end of a window. The default is 2.
            lang_sym: Overrides the constructor's.
            task_sym: Overrides the constructor's.

        Returns:
            One segment, (start, end, text), that covers the recording.
        """
        prompts = [self._create_prompt(None, lang_sym, task_sym)]
        (transcript,) = self._transcribe_long(
            [speech], prompts, self._get_batch_seconds(batch_size), context_len_in_secs or 2.0
        )
        return [(0.0, transcript.duration, transcript.text)]

    def _get_batch_seconds(self, batch_size: int) -> float:
        # Half a window is added, so that rounding down gives `batch_size` windows.
        return (
            (batch_size + 0.5) * self._loaded.model.settings.window_samples / self._loaded.model.sample_rate
        )

    def _create_prompt(
        self, text_prev: PreviousText, lang_sym: str | None, task_sym: str | None
    ) -> TaskPrompt:
        language, task = lang_sym or self.lang_sym, task_sym or self.task_sym
        if text_prev is None or isinstance(text_prev, str):
            return self._special_tokens.create_prompt(language, task, text_prev)
        prompt = self._special_tokens.create_prompt(language, task)
        token_ids = tuple(np.asarray(text_prev).tolist())
        if token_ids and self._special_tokens.no_text not in token_ids:
            return prompt._replace(text_tokens=token_ids)
        return prompt

    def _transcribe_long(
        self,
        sources: Sequence[AudioSource],
        prompts: Sequence[TaskPrompt],
        batch_s: float,
        context_s: float | None,
    ) -> list[Transcript]:
        loaded = self._loaded
        settings = resolve_decode_settings(
            loaded, {"search": "greedy", "context_s": context_s, "batch_s": batch_s, "vad": False}
        )
        recordings = (
            recording._replace(prompt=prompt)
            for source, prompt in zip(sources, prompts, strict=True)
            for recording in open_inputs([source], None, loaded.model.sample_rate)
        )
        options = DecodeOptions(with_layers=self.generate_interctc_outputs)
        default_prompt = self._special_tokens.create_prompt()
        transcripts = list(
            iter_multitask_transcripts(
                loaded, recordings, settings, options, default_prompt, always_overlaps=True
            )
        )
        for transcript in transcripts:
            if transcript.error:
                raise UserError(transcript.error)
        return transcripts

    def _decode(self, speech: AudioArray, prompt: TaskPrompt, settings: DecodeSettings) -> Output:
        model = self._loaded.model
        waveform = convert_speech(speech, model.sample_rate)[:]
        if len(waveform) > model.settings.window_samples:
            results, layers = self._decode_windows(waveform, prompt)
        else:
            results, layers = self._decode_one_window(waveform, prompt, settings)
        return (results, layers) if self.generate_interctc_outputs else results

    def _decode_windows(
        self, waveform: NDArray[np.float32], prompt: TaskPrompt
    ) -> tuple[list[Result], LayerTokens]:
        tokenizer, batch_s = self._loaded.bundle.tokenizer, DEFAULT_BATCH_S[self._loaded.model.device.type]
        (transcript,) = self._transcribe_long([waveform], [prompt], batch_s, context_s=None)
        language = (
            self._special_tokens.languages[transcript.language] if transcript.language else prompt.language
        )
        token_ids = [language, prompt.task, *tokenizer.encode([transcript.text])[0]]
        layers = {block: tokenizer.encode_as_pieces(text) for block, text in transcript.layers.items()}
        return [self._make_result(token_ids, score=None)], layers

    def _decode_one_window(
        self, waveform: NDArray[np.float32], prompt: TaskPrompt, settings: DecodeSettings
    ) -> tuple[list[Result], LayerTokens]:
        """The results keep the special tokens, as ESPnet's do, and so do not come from a `Transcript`."""
        loaded = self._loaded

        def process_batch(batch: EncodedBatch) -> tuple[list[Result], LayerTokens]:
            encoder_output = EncoderOutput.from_log_probs([loaded.compute_log_probs(batch.encoded)[0]])
            (decoded,) = run_search(
                loaded.model, encoder_output, settings, self._options, loaded.fusion, loaded.precision
            )
            results = [
                self._make_result(token_ids, None if settings.search == "greedy" else score)
                for token_ids, score in decoded.hypotheses
            ]
            layers = {
                block: self._collapse_path(paths.wait()[0].tolist())
                for block, paths in batch.layer_paths.items()
            }
            return results, layers

        chunker = create_chunker(loaded.model, settings, prompt)
        recordings = [InputRecording("speech", waveform)]
        ((_, output),) = iter_encoder_outputs(
            recordings, chunker, process_batch, loaded.precision, self.generate_interctc_outputs
        )
        assert output
        return output

    def _collapse_path(self, path: list[int]) -> list[str]:
        tokens = (self.token_list[token_id] for token_id, _ in itertools.groupby(path) if token_id != BLANK)
        return [token for token in tokens if token not in SOS_AND_EOS]

    def _make_result(self, token_ids: list[int], score: float | None) -> Result:
        tokenizer = self._loaded.bundle.tokenizer
        tokens = [self.token_list[token_id] for token_id in token_ids]
        text_ids = [
            token_id for token_id in token_ids if not SYMBOL_PATTERN.fullmatch(self.token_list[token_id])
        ]
        hypothesis = None
        if score is not None:
            sos_id, eos_id = (tokenizer.symbols.get(token, len(tokenizer) - 1) for token in SOS_AND_EOS)
            hypothesis = Hypothesis(torch.tensor([sos_id, *token_ids, eos_id]), torch.tensor(score))
        return tokenizer.decode(token_ids), tokens, token_ids, tokenizer.decode(text_ids), hypothesis


class Speech2TextGreedySearch(Speech2Text):
    """Greedy search with an OWSM-CTC model: a call is `best_path`. By default it identifies the language."""

    lang_sym = "<nolang>"
    __call__ = Speech2Text.best_path

    def decode_long_batched_buffered(
        self,
        speech: AudioArray | AudioPath,
        batch_size: int = 1,
        context_len_in_secs: float | None = None,
        lang_sym: str | None = None,
        task_sym: str | None = None,
    ) -> str:
        """As `decode_long`, but return only the text."""
        ((_, _, text),) = self.decode_long(speech, batch_size, context_len_in_secs, lang_sym, task_sym)
        return text

    def batch_decode(
        self,
        speech: AudioArray | AudioPath | list[AudioArray | AudioPath],
        batch_size: int = 16,
        context_len_in_secs: float | None = None,
        text_prev: str | list[str] | None = None,
        lang_sym: str | list[str] | None = None,
        task_sym: str | list[str] | None = None,
    ) -> str | list[str]:
        """Decode recordings of any length in overlapping windows, which share batches.

        Args:
            speech: An array at the model's sample rate or the path of an audio file, or a list of those.
            batch_size: The number of windows in a batch.
            context_len_in_secs: The context at each end of a window. The default is 4.
            text_prev: The preceding text, for all recordings or as a list with one for each.
            lang_sym: The language token, for all recordings or as such a list.
            task_sym: The task token, for all recordings or as such a list.

        Returns:
            The text, or a list of texts if `speech` is a list.
        """
        sources = list(speech) if isinstance(speech, list | tuple) else [speech]
        prompt_columns = (
            value if isinstance(value, list) else [value] * len(sources)
            for value in (text_prev, lang_sym, task_sym)
        )
        prompts = list(itertools.starmap(self._create_prompt, zip(*prompt_columns, strict=True)))
        transcripts = self._transcribe_long(
            sources, prompts, self._get_batch_seconds(batch_size), context_len_in_secs or 4.0
        )
        texts = [transcript.text for transcript in transcripts]
        return texts if isinstance(speech, list | tuple) else texts[0]
