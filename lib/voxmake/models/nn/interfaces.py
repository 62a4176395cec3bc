"""The interfaces of a model's components: front end, encoder and heads. `registry.py` constructs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

# Maps the number of a block, counted from 1, and its output (B, T, d_model) to the next block's input.
IntermediateTransform = Callable[[int, Tensor], Tensor]


class EncodedPrompts(NamedTuple):
    """What a multitask model's encoder receives besides the features."""

    prefix: Tensor  # (B, 2, d_model): the embeddings of the language and the task
    prompt: Tensor  # (B, P, d_model)
    prompt_mask: Tensor  # (B, 1, 1, P), false at padded positions


class TokenParameter(NamedTuple):
    """A parameter with one slice for each token, which must be remapped when the vocabulary changes."""

    parameter: Tensor
    token_dim: int = 0
    is_embedding: bool = False


class Component(nn.Module):
    """A direct submodule of a model that describes itself to the optimizer, the compiler and FSDP."""

    # True for a third-party module, whose weights come from a pretrained model and not from initialization.
    is_pretrained = False

    def get_layers(self) -> list[nn.Module]:
        """Return the repeated layers, such as Transformer blocks, in order of execution."""
        return []

    def get_hidden_modules(self) -> list[nn.Module]:
        """Return the modules whose linear layers Muon trains."""
        return self.get_layers()

    def get_token_parameters(self) -> list[TokenParameter]:
        """Return the parameters whose shape depends on the vocabulary size."""
        return []


class Frontend(Component, ABC):
    """Computes features. `ModelSettings.framing` must give the same frame counts, for use without torch."""

    output_size: int

    @abstractmethod
    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features (B, T, output_size) and their lengths (B,).

        `inputs` are waveforms (B, N), or the hidden states of the model's frozen upstream if it has one.
        `lengths` (B,) count samples in either case.
        """

    def forward_cached(self, cached_features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, from the precomputed output of the part that has no trainable parameters."""
        raise TypeError(f"{type(self).__name__} does not accept cached features.")


class Encoder(Component, ABC):
    """Maps features to the frames that the heads read. Padding must not affect any unpadded frame."""

    output_size: int
    # If true, training keeps only each layer's input, and recomputes the layer in the backward pass.
    uses_activation_checkpointing = False

    @abstractmethod
    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        prompts: EncodedPrompts | None = None,
        transform_intermediate: IntermediateTransform | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Map `features` (B, T, F) and `lengths` (B,) to (B, T', output_size) and lengths, which may be 0.

        Args:
            prompts: Only for a multitask model, in which every row is a full window.
            transform_intermediate: Applied after each block in `EncoderSettings.intermediate_ctc`.
        """


class Head(Component, ABC):
    """Predicts tokens from the encoder's output. Its loss is in `voxmake.training.head_losses`."""

    @abstractmethod
    def get_token_parameters(self) -> list[TokenParameter]: ...
