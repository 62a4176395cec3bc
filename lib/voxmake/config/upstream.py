"""Settings for an upstream: a pretrained speech encoder in transformers' format."""

from pydantic import PositiveInt

from voxmake.config.base import Settings
from voxmake.config.upstream_architectures import AnyArchitecture

# Until its config has been read, an upstream is assumed to have the size of wav2vec 2.0's "large" variants.
DEFAULT_PARAMETER_COUNT = 315_000_000
# The value of `upstream.name` that planning replaces by the rules in `upstream_choice.py`.
AUTO_UPSTREAM = "auto"


class UpstreamInfo(Settings):
    """What voxmake reads from an upstream's own files. A recipe does not set it."""

    HASH_EXCLUDED = frozenset({"hub_id", "adapter_language"})

    hub_id: str | None  # including the revision that was downloaded
    standardizes: bool  # whether each waveform is scaled to zero mean and unit variance
    architecture: AnyArchitecture
    # Each frame is projected to this many, as CTC over characters needs more than Parakeet's 12.5 a second.
    upsampling: PositiveInt = 1
    adapter_language: str | None = None  # the code of the language adapter that was loaded

    def count_hidden_states(self, summed_layers: int | None) -> int:
        """Return the number of hidden states that a frozen upstream outputs for `upstream.summed_layers`."""
        available_count = self.architecture.num_hidden_layers + 1
        return min(summed_layers or available_count, available_count)


class UpstreamSettings(Settings):
    # The hash covers the upstream's content, as an input, and not its location.
    HASH_EXCLUDED = frozenset({"name"})

    name: str = ""
    """The upstream's Hugging Face Hub id or local directory, or `auto` to
    [choose one](upstreams.md#what-quick-pretrained-chooses)"""
    layers: PositiveInt | None = None
    """The number of Transformer layers to keep, from the bottom; `null` keeps all"""
    summed_layers: PositiveInt | None = None
    """The number of a frozen upstream's kept layers, from the top, whose outputs are cached and summed;
    `null` takes all, and the first layer's input"""
    features: PositiveInt = 80
    """The dimension to which the weighted sum of a frozen upstream's layers is projected"""
    fetched: UpstreamInfo | None = None

    def estimate_parameter_count(self) -> int:
        return (
            self.fetched.architecture.estimate_parameter_count() if self.fetched else DEFAULT_PARAMETER_COUNT
        )
