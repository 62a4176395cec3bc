"""The Python API of a loaded model: transcription, language identification and alignment."""

from collections.abc import Iterator
from typing import Unpack, overload

import torch

from voxmake.config.decoding import Precision
from voxmake.inference.alignment.align import align_lines, get_recording_id
from voxmake.inference.alignment.lines import TextSource, read_lines
from voxmake.inference.alignment.result import Alignment
from voxmake.inference.decode import DecodeOptions
from voxmake.inference.inputs import (
    AudioArray,
    AudioPath,
    AudioSource,
    AudioSources,
    is_single_recording,
    open_inputs,
)
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.options import (
    SearchOverrides,
    TranscribeOptions,
    check_decode_options,
    resolve_decode_settings,
)
from voxmake.inference.transcript import Transcript
from voxmake.inference.transcription import iter_transcripts
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.utils.errors import UserError

LanguageProbabilities = dict[str, float]


class Recognizer:
    """A model on a device. `voxmake.load` creates one from a path or a Hub id."""

    def __init__(
        self, bundle: Bundle, device: torch.device, precision: Precision = "fp32", lang: str | None = None
    ) -> None:
        self._default_language = lang
        self.loaded = LoadedModel.from_bundle(bundle, device, precision)

    @property
    def bundle(self) -> Bundle:
        return self.loaded.bundle

    @property
    def model(self) -> AsrModel:
        """The model as it runs: on the device, and in the requested precision."""
        return self.loaded.model

    @property
    def sample_rate(self) -> int:
        """The model's sample rate, in hertz. Audio at any other rate is resampled."""
        return self.loaded.model.sample_rate

    @overload
    def transcribe(self, audio: AudioArray, **options: Unpack[TranscribeOptions]) -> Transcript: ...
    @overload
    def transcribe(  # type: ignore[overload-overlap]  # a str is also a Sequence
        self, audio: AudioPath, **options: Unpack[TranscribeOptions]
    ) -> Transcript | list[Transcript]: ...
    @overload
    def transcribe(self, audio: AudioSources, **options: Unpack[TranscribeOptions]) -> list[Transcript]: ...
    def transcribe(
        self, audio: AudioArray | AudioPath | AudioSources, **options: Unpack[TranscribeOptions]
    ) -> Transcript | list[Transcript]:
        """Transcribe recordings of any length. The arguments are those of `stream`.

        Returns:
            One transcript for an array or an audio file. A list of them, in order, for a list, an iterator,
            a directory or a table.

        Raises:
            UserError: For an invalid option, or at the first recording that cannot be read.
        """
        transcripts = []
        for transcript in self.stream(audio, **options):
            if transcript.error:
                raise UserError(transcript.error)
            transcripts.append(transcript)
        return transcripts[0] if is_single_recording(audio) else transcripts

    def stream(
        self,
        audio: AudioSource | AudioSources,
        *,
        rate: int | None = None,
        nbest: int = 1,
        words: bool = True,
        lang: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        layers: bool = False,
        **search: Unpack[SearchOverrides],
    ) -> Iterator[Transcript]:
        """Yield transcripts in order, as they are ready. Only a few batches of audio are in memory at a time.

        Args:
            audio: A path, an array, or a list, tuple or iterator of those. A path is an audio file, a
                directory, a table or a Kaldi data directory. An array is a NumPy array or a tensor of floats
                in [-1, 1] or of PCM integers: (samples,), (channels, samples) or (samples, channels).
            rate: The arrays' sample rate, in hertz. The default is the model's.
            nbest: The maximum length of `Transcript.alternatives`. More than 1 needs a beam search.
            words: Whether to compute `Transcript.words`.
            lang: For a multitask model or Whisper: the spoken language, such as `eng`. By default it is
                identified, unless a Whisper model has its own language, which `auto` overrides.
            task: For those models: `asr`, the default, or a translation task such as `st_eng`.
            prompt: For those models: the text that precedes the audio.
            layers: For a multitask model: whether to compute `Transcript.layers`.
            **search: Keys of a recipe's `decode` section, such as `search="prefix"` or `beam=10`, which
                override the bundle's.

        Returns:
            One transcript for each recording. That of an unreadable recording has `error` set.

        Raises:
            UserError: For an invalid option, when it is called and before any audio is read.
        """
        if "sample_rate" in search or (rate is not None and rate <= 0):
            raise UserError("Give the arrays' sample rate as `rate`, in hertz.")
        settings = resolve_decode_settings(self.loaded, search)
        options = DecodeOptions(nbest, with_spans=words, with_layers=layers)
        check_decode_options(self.loaded, settings, options)
        task_prompt = self.loaded.create_prompt(lang or self._default_language, task, prompt)
        recordings = open_inputs(audio, rate, self.sample_rate)
        return iter_transcripts(self.loaded, recordings, settings, options, task_prompt)

    @overload
    def identify(self, audio: AudioArray, **options: Unpack[TranscribeOptions]) -> LanguageProbabilities: ...
    @overload
    def identify(  # type: ignore[overload-overlap]  # a str is also a Sequence
        self, audio: AudioPath, **options: Unpack[TranscribeOptions]
    ) -> LanguageProbabilities | list[LanguageProbabilities]: ...
    @overload
    def identify(
        self, audio: AudioSources, **options: Unpack[TranscribeOptions]
    ) -> list[LanguageProbabilities]: ...
    def identify(
        self, audio: AudioArray | AudioPath | AudioSources, **options: Unpack[TranscribeOptions]
    ) -> LanguageProbabilities | list[LanguageProbabilities]:
        """Identify the spoken language with a multitask model or Whisper.

        The arguments are those of `stream`, but the search is always greedy and no words are timed.

        Returns:
            The probability of each language code, likeliest first. A list of those where `transcribe`
            returns a list.

        Raises:
            UserError: If the model identifies no languages, and as `transcribe` does.
        """
        unspecified_language = self.loaded.get_unspecified_language()
        options["lang"] = options.get("lang") or unspecified_language
        options["words"], options["search"] = False, "greedy"
        result = self.transcribe(audio, **options)
        return (
            [transcript.languages for transcript in result] if isinstance(result, list) else result.languages
        )

    def align(
        self,
        audio: AudioArray | AudioPath,
        text: TextSource,
        *,
        rate: int | None = None,
        lang: str | None = None,
        plain: bool = False,
    ) -> Alignment:
        """Find when each line and word of `text` is spoken. The text and the audio may each omit lines.

        Args:
            audio: One audio file or array, as for `stream`, of up to 24 hours.
            text: The lines in spoken order: a mapping of id to line, a list of lines, or the path of a file
                of `id text` lines. Case and punctuation do not matter.
            rate: The array's sample rate, in hertz. The default is the model's.
            lang: For a multitask model: the spoken language, such as `eng`.
            plain: Whether the file's lines have no ids. Such lines are numbered.

        Returns:
            A sequence of the aligned lines. The others are in its `failures`.

        Raises:
            UserError: If the audio or the text cannot be read, or the model can encode none of the text.
        """
        lines = read_lines(text, get_recording_id(audio), plain)
        alignment, _ = align_lines(
            self.loaded, audio, lines, sample_rate=rate, language=lang or self._default_language
        )
        return alignment
