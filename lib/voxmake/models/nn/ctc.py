"""The CTC head, and self-conditioning on its posteriors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.models.nn.interfaces import Component, Head, TokenParameter
from voxmake.models.nn.layers import Linear, is_half_on_gpu

# A GPU's fastest half-precision matrix products need aligned sizes, and OWSM-CTC has 50,002 tokens.
VOCABULARY_ALIGNMENT = 64


class CtcHead(Linear, Head):
    """A linear projection from each frame to the tokens, of which the first is the blank."""

    # Whether, in half precision on a GPU, the vocabulary is padded with logits of -inf to an aligned size.
    pads_vocabulary = False

    def compute_logits(self, encoded: Tensor) -> Tensor:
        """Map (B, T, d_model) to (B, T, V), where V includes any padding."""
        padding = -self.out_features % VOCABULARY_ALIGNMENT
        if not (self.pads_vocabulary and padding and is_half_on_gpu(encoded)):
            return self(encoded)
        weight = F.pad(self.weight, (0, 0, 0, padding))
        return F.linear(encoded, weight, F.pad(self.bias, (0, padding), value=-torch.inf))

    def compute_log_probs(self, encoded: Tensor) -> Tensor:
        """Map (B, T, d_model) to float32 log-probabilities (B, T, V), with V unpadded."""
        return self.compute_logits(encoded)[..., : self.out_features].float().log_softmax(-1)

    def get_token_parameters(self) -> list[TokenParameter]:
        return [TokenParameter(self.weight), TokenParameter(self.bias)]


class SelfConditioning(Linear, Component):
    """Projects an intermediate block's CTC posteriors back to `d_model` (Nozaki and Komatsu, 2021)."""

    def project_posteriors(self, logits: Tensor) -> Tensor:
        """Map the result of `CtcHead.compute_logits`, whose V may be padded, to (B, T, d_model)."""
        # An explicit dtype keeps autocast from making a float32 copy.
        posteriors = logits.softmax(-1, dtype=logits.dtype)
        padding = logits.size(-1) - self.in_features
        if padding:
            return F.linear(posteriors, F.pad(self.weight, (0, padding)), self.bias)
        return self(posteriors)

    def get_token_parameters(self) -> list[TokenParameter]:
        return [TokenParameter(self.weight, token_dim=1)]
