"""The speech recognition model: a front end, an encoder and heads, each chosen from `registry.py`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import ModelSettings
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.ctc import CtcHead, SelfConditioning
from voxmake.models.nn.decoder import Decoder
from voxmake.models.nn.frontend import NormalizationPrior, create_normalizer
from voxmake.models.nn.prompt_encoder import PromptEncoder, TaskPromptBatch
from voxmake.models.nn.registry import ENCODERS, FRONTENDS, HEADS, create_postencoder
from voxmake.models.nn.whisper_decoder import WhisperDecoder

BLANK = 0

# Receives an intermediate block's number, counted from 1, and its logits from `compute_ctc_logits`.
IntermediateHook = Callable[[int, Tensor], None]


class FeatureAugmentation(Protocol):
    """Augments features (B, T, F) with lengths (B,), both before and after their normalization."""

    def add_reverb_and_noise(self, log_mels: Tensor, lengths: Tensor, /) -> Tensor: ...

    def __call__(
        self, normalized_features: Tensor, lengths: Tensor, normalized_zero: Tensor, /
    ) -> tuple[Tensor, Tensor]: ...


class AsrModel(TrainableModel):
    """Audio passes through `upstream`, `frontend`, `normalize`, `preencoder`, `encoder` and `postencoder`.

    Attribute names are checkpoint keys, and the paths that `train.freeze` matches. The order of assignment
    fixes the order of parameters in optimizer checkpoints, and the order of construction fixes the initial
    weights for a seed.

    Args:
        settings: The architecture. An upstream's weights are uninitialized until `load_upstream`.
        vocab_size: The token count, including the blank, which is first, and `eos_id`, which is last.
    """

    ctc: CtcHead  # None for Whisper, which `ModelSettings.require_ctc` rejects
    decoder: Decoder | None
    whisper: WhisperDecoder | None

    def __init__(self, settings: ModelSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.sample_rate = settings.frontend.sample_rate
        self.hop_length = settings.framing.hop
        self.eos_id = vocab_size - 1  # also starts a sentence

        frontend_modules = FRONTENDS[settings.frontend_type](settings)
        self.preencoder = frontend_modules.preencoder
        self.upstream = frontend_modules.upstream
        self.frontend = frontend_modules.frontend
        self.encoder = ENCODERS[settings.encoder_type](settings, frontend_modules.output_size)
        self.normalize = create_normalizer(settings, self.frontend.output_size)
        self.postencoder = create_postencoder(settings, self.encoder.output_size)

        d_model = (self.postencoder or self.encoder).output_size
        for name, create_head in HEADS.items():
            head = create_head(settings, d_model, vocab_size) if name in settings.head_names else None
            setattr(self, name, head)
        self.conditioning = (
            SelfConditioning(vocab_size, d_model) if settings.encoder.self_conditioning else None
        )
        # The prompt encoder. `cues` is its key in stored weights.
        self.cues = (
            PromptEncoder(vocab_size, settings.multitask.prompt, d_model) if settings.multitask else None
        )

    @property
    def has_fixed_window(self) -> bool:
        return self.settings.window_samples > 0

    def get_frozen_modules(self) -> dict[str, nn.Module]:
        return {"upstream": self.upstream} if self.upstream else {}

    def get_randomly_initialized_modules(self) -> list[nn.Module]:
        """Return the submodules with no pretrained weights, in the order in which to reinitialize them."""
        modules: list[nn.Module | None] = [
            self.preencoder,
            self.postencoder,
            *self.get_heads().values(),
            self.conditioning,
            self.cues,
        ]
        if not self.encoder.is_pretrained:
            modules.append(self.encoder)
        return [module for module in modules if module is not None]

    def load_upstream(self, state: Mapping[str, Tensor]) -> None:
        """Load an `Upstream`'s state dict into the frozen upstream, or else the front end and encoder."""
        target = self.upstream or nn.ModuleDict({"frontend": self.frontend, "encoder": self.encoder})
        target.load_state_dict(state)

    def encode(
        self,
        audio: Tensor,
        lengths: Tensor,
        augment: FeatureAugmentation | None = None,
        cached_features: Tensor | None = None,
        task_prompts: TaskPromptBatch | None = None,
        intermediate_hook: IntermediateHook | None = None,
        normalization_prior: NormalizationPrior | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the encoder's output (B, T, d_model) and its lengths (B,), which may be 0.

        Args:
            audio: Zero-padded waveforms (B, N).
            lengths: Their sample counts (B,). A model with a fixed window reads all N samples regardless.
            augment: The augmentation to apply to the features.
            cached_features: Precomputed log-mels or hidden states of the frozen upstream, to use in place
                of the values in `audio`.
            task_prompts: The languages, tasks and text prompts, which a multitask model requires.
            intermediate_hook: Called for each block in `encoder.intermediate_ctc`.
            normalization_prior: Only for a model whose `normalize` is an `UtteranceNorm`.
        """
        if self.whisper:
            audio = F.pad(audio, (0, self.settings.window_samples - audio.size(1)))
        if self.has_fixed_window:
            lengths = torch.full_like(lengths, audio.size(1))
        features, feature_lengths = self._compute_features(audio, lengths, cached_features)
        if augment:
            features = augment.add_reverb_and_noise(features, feature_lengths)
        normalize = (
            partial(self.normalize, prior=normalization_prior) if normalization_prior else self.normalize
        )
        features, normalized_zero = normalize(features, feature_lengths)
        if augment:
            features, feature_lengths = augment(features, feature_lengths, normalized_zero)

        encoded_prompts = self.cues(task_prompts) if self.cues else None
        transform = None
        if intermediate_hook or self.conditioning:
            transform = partial(self._apply_intermediate_ctc, intermediate_hook)
        if self.preencoder:
            features, feature_lengths = self.preencoder.project_frames(features, feature_lengths)
        encoded, encoder_lengths = self.encoder(features, feature_lengths, encoded_prompts, transform)
        if self.postencoder:
            return self.postencoder.project_frames(encoded, encoder_lengths)
        return encoded, encoder_lengths

    def compute_ctc_logits(self, encoded: Tensor) -> Tensor:
        """Map (B, T, d_model) to (B, T, V). In half precision on a GPU, V is padded with logits of -inf."""
        return self.ctc.compute_logits(encoded)

    def compute_ctc_log_probs(self, encoded: Tensor) -> Tensor:
        """Map (B, T, d_model) to float32 log-probabilities (B, T, V), with V unpadded."""
        return self.ctc.compute_log_probs(encoded)

    def _compute_features(
        self, audio: Tensor, lengths: Tensor, cached_features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if cached_features is not None:
            return self.frontend.forward_cached(cached_features, lengths)
        return self.frontend(self.upstream(audio, lengths) if self.upstream else audio, lengths)

    def _apply_intermediate_ctc(self, hook: IntermediateHook | None, block_number: int, x: Tensor) -> Tensor:
        logits = self.compute_ctc_logits(x)
        if hook:
            hook(block_number, logits)
        return x + self.conditioning.project_posteriors(logits) if self.conditioning else x
