"""The interface through which training and inference prepare any model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from voxmake.models.nn.interfaces import Component, Head, TokenParameter
from voxmake.models.nn.layers import Dropout


class TrainableModel(nn.Module):
    """A speech recognition model or a language model, made of `Component` submodules."""

    hop_length: int  # the length of one input frame: in samples for speech, and 1 for tokens

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def has_fixed_window(self) -> bool:
        """Whether the model reads every sample of its input, so that extra padding changes the output."""
        return False

    def get_heads(self) -> dict[str, Head]:
        """Return the heads by attribute name, in order of construction."""
        return {name: module for name, module in self.named_children() if isinstance(module, Head)}

    def get_layers(self, *, include_pretrained: bool) -> list[nn.Module]:
        """Return the repeated layers of all components, in parameter order. Frozen modules have none.

        Args:
            include_pretrained: Whether to include the third-party layers of a fine-tuned upstream.
        """
        return [
            layer
            for component in self._get_components()
            if include_pretrained or not component.is_pretrained
            for layer in component.get_layers()
        ]

    def get_hidden_matrices(self) -> list[Tensor]:
        """Return the weights that Muon trains, in parameter order. A pretrained component has none."""
        return [
            module.weight
            for component in self._get_components()
            if not component.is_pretrained
            for hidden_module in component.get_hidden_modules()
            for module in hidden_module.modules()
            if isinstance(module, nn.Linear) and module.weight.requires_grad
        ]

    def get_token_parameters(self) -> list[TokenParameter]:
        """Return every parameter whose shape depends on the vocabulary size."""
        return [
            token_parameter
            for component in self._get_components()
            for token_parameter in component.get_token_parameters()
        ]

    def get_frozen_modules(self) -> dict[str, nn.Module]:
        """Return, by attribute name, the submodules that no training run changes, whatever its settings."""
        return {}

    def compile_blocks(self, uses_hashed_dropout: bool = False) -> None:
        """Compile voxmake's own layers. Those of one class share code, so this beats compiling the model.

        With `uses_hashed_dropout`, compiled and eager layers draw the same masks, and so can be compared.
        """
        # A layer that fails to compile then runs eagerly, with a warning.
        torch._dynamo.config.suppress_errors = True
        for layer in self.get_layers(include_pretrained=False):
            for module in layer.modules():
                if isinstance(module, Dropout):
                    module.uses_hashed_mask = uses_hashed_dropout
            layer.compile(dynamic=True, options={"fallback_random": uses_hashed_dropout})

    def get_epoch_state(self) -> dict[str, Tensor]:
        """Return the state dict without the frozen modules, which are large and never change."""
        prefixes = tuple(f"{name}." for name in self.get_frozen_modules())
        return {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(prefixes)}

    def get_checkpoint_state(self) -> dict[str, Tensor]:
        """As `get_epoch_state`, without any frozen parameter. A resumed run initializes those again."""
        parameters = self.named_parameters(remove_duplicate=False)
        frozen_names = {name for name, parameter in parameters if not parameter.requires_grad}
        return {name: tensor for name, tensor in self.get_epoch_state().items() if name not in frozen_names}

    def load_checkpoint_state(self, state: Mapping[str, Tensor]) -> None:
        """Load the result of `get_checkpoint_state` or `get_epoch_state`. What it omits keeps its values."""
        required_names = self.get_checkpoint_state().keys()
        frozen_state = {
            name: tensor for name, tensor in self.state_dict().items() if name not in required_names
        }
        self.load_state_dict({**frozen_state, **state})

    def _get_components(self) -> list[Component]:
        return [module for module in self.children() if isinstance(module, Component)]
