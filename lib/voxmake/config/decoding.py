"""The settings of decoding."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from voxmake.config.base import Settings, UnitInterval

Search = Literal["greedy", "prefix", "joint"]
Precision = Literal["fp32", "bf16", "fp16"]
TUNED_WEIGHTS = ("ctc_weight", "lm_weight", "ngram_weight", "length_bonus", "word_bonus", "oov_penalty")


class DecodeSettings(Settings):
    HASH_EXCLUDED = frozenset({"batch_s"})

    search: Literal[Search, "auto"] = "joint"
    """The search algorithm: best-path CTC, beam search on CTC alone, joint CTC/attention beam search, or
    [the better](language-models.md#automatic-search) of the first two"""
    beam: PositiveInt = 20
    """The number of hypotheses that a beam search keeps"""
    ctc_weight: UnitInterval = 0.3
    """The weight of the CTC score in joint search. The attention decoder's is 1 minus this."""
    lm_weight: NonNegativeFloat = 0.3
    """The weight of the Transformer language model's score, if the model has one"""
    ngram_weight: NonNegativeFloat = 0.3
    """The weight of the n-gram's score, in natural logarithms, if the model has one"""
    length_bonus: float = 0.0
    """The score added to a hypothesis for each of its tokens"""
    word_bonus: float = 0.0
    """The score added for each word, in [prefix search](language-models.md#prefix-search) with a word
    n-gram"""
    oov_penalty: float = Field(default=3.0, ge=0, le=100)
    """The negative log-probability that a word is outside the n-gram's vocabulary, in the same search"""
    tune: bool = False
    """Whether to [tune](language-models.md#tuning) the weights, bonuses and penalty above on the
    validation set"""
    min_length_ratio: UnitInterval = 0.0
    """The minimum number of tokens, as a fraction of the encoder frames. It is lowered in steps of 0.1 until
    a hypothesis ends."""
    max_length_ratio: float = 0.0
    """The maximum number of tokens: a fraction of the encoder frames if positive, and a count if negative.
    `0` enables end detection."""
    whole_s: PositiveFloat = 30.0
    """The duration in seconds above which an utterance of a test set is
    [cut at its pauses](transcribing.md#long-recordings)"""
    vad: bool = True
    """Whether [voice activity detection](transcribing.md#audio-without-speech) may split a recording of any
    duration, and suppress words where it finds no speech"""
    context_s: PositiveFloat | None = None
    """Seconds of context at each end of a multitask model's overlapping windows; `null` for 2/15 of the
    window"""
    batch_s: PositiveFloat | None = None
    """Seconds of padded audio in a batch; `null` for 120 on a CPU and 600 on a GPU, less for wide beams,
    and up to four times more for beam search on a large GPU"""

    @property
    def effective_ctc_weight(self) -> float:
        return self.ctc_weight if self.search == "joint" else 1.0

    @property
    def allows_frame_search(self) -> bool:
        """Whether the search is frame-synchronous, if the model has an n-gram and no Transformer LM."""
        return self.search in ("prefix", "auto") and not (self.min_length_ratio or self.max_length_ratio)

    def with_tuned_weights(self, tuned: "DecodeSettings | None") -> Self:
        """If `tune` is set, take the search and its weights from `tuned`, which the tune stage stores."""
        if not (self.tune and tuned):
            return self
        tuned_values = {key: getattr(tuned, key) for key in ("search", *TUNED_WEIGHTS)}
        return self.model_copy(update={"tune": False} | tuned_values)
