"""The rules by which `model.upstream.name: auto` chooses an encoder, its layers and a training method.

They take the best encoder whose estimated cost fits in `train.minutes`. The estimate counts floating-point
operations and measures nothing, so equal machines get equal choices however busy they are.
"""

from typing import NamedTuple, Self

from pydantic import BaseModel

from voxmake.config.merge import NestedDict, merge_nested
from voxmake.config.model import UPSTREAM_BLOCK, ModelSettings
from voxmake.config.recipe import Recipe
from voxmake.config.training import TrainSettings
from voxmake.config.unused import is_in_sections

# Sustained rates: of a slow core with AVX2 in float32, and of an old GPU in half precision.
FLOPS_PER_CORE = 55e9
GPU_FLOPS = 20e12
# The `features` rule uses at most this many threads.
MAX_USEFUL_CORES = 8
# For one second of audio: two operations in each of 50 frames, and 15% for attention and the front end.
FLOPS_PER_PARAMETER = 115
# A frozen encoder may take this fraction of the budget. Its head trains for the rest.
MAX_CACHING_FRACTION = 0.6
# Fine-tuning needs ten iterations over the corpus, in which a step costs three forward passes.
FINE_TUNING_FORWARD_PASSES = 30
MIN_FINE_TUNING_GPU_GB = 14
FINE_TUNING_BATCH_S = 64
# A recipe that sets one of these asks for a frozen encoder.
HEAD_KEYS = (
    "model.encoder",
    "model.decoder",
    "model.normalize",
    "model.upstream.features",
    "model.upstream.summed_layers",
    "train.cache_gb",
)


class Machine(NamedTuple):
    core_count: int
    gpu_memory_gb: float = 0.0  # 0 without a GPU

    @property
    def flops(self) -> float:
        return GPU_FLOPS if self.gpu_memory_gb else FLOPS_PER_CORE * min(self.core_count, MAX_USEFUL_CORES)

    def describe(self) -> str:
        return "a GPU" if self.gpu_memory_gb else f"{self.core_count} core{'s' * (self.core_count > 1)}"


class Candidate(NamedTuple):
    hub_id: str
    download_mb: int
    licence: str
    parameters_per_layer: float
    total_layer_count: int
    layer_count: int  # of the layers to keep

    def estimate_forward_minutes(self, hours: float, machine: Machine) -> float:
        return 60 * hours * FLOPS_PER_PARAMETER * self.parameters_per_layer * self.layer_count / machine.flops


W2V_BERT = Candidate("facebook/w2v-bert-2.0", 2320, "MIT", 24.2e6, 24, 24)
_WHISPER_SMALL = Candidate("openai/whisper-small", 970, "Apache-2.0", 7.1e6, 12, 10)
# Costliest first.
WHISPER_CANDIDATES = (
    _WHISPER_SMALL,
    _WHISPER_SMALL._replace(layer_count=8),
    Candidate("openai/whisper-base", 290, "Apache-2.0", 3.2e6, 6, 6),
    Candidate("openai/whisper-tiny", 150, "Apache-2.0", 1.8e6, 4, 4),
)


class UpstreamRequest(NamedTuple):
    """All that a choice reads from a recipe. Recipes that agree in it share their choice."""

    minutes: float
    layer_count: int | None
    speed_count: int
    finetunes: bool | None  # None leaves the method open

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        model, train = recipe.model, recipe.train
        assert isinstance(model, ModelSettings) and model.upstream and train and train.minutes
        finetunes = None
        if model.finetunes_upstream or train.lora or train.top_layers:
            finetunes = True
        elif any(is_in_sections(key, HEAD_KEYS) for key in recipe.list_unchecked_keys("model", "train")):
            finetunes = False
        return cls(train.minutes, model.upstream.layers, len(train.augment.speeds), finetunes)


class UpstreamChoice(BaseModel):
    """It holds settings and not a rule's name, so that later rules do not change a recorded choice."""

    description: str
    overrides: NestedDict  # of the recipe's `model` and `train`
    train_defaults: NestedDict = {}  # for the keys of `train` that the recipe does not set

    def apply_to(self, recipe: Recipe) -> Recipe:
        values = recipe.model_dump(include={"model", "train"}, exclude_unset=True)
        values = merge_nested(merge_nested({"train": self.train_defaults}, values), self.overrides)
        model, train = (
            ModelSettings.model_validate(values["model"]),
            TrainSettings.model_validate(values["train"]),
        )
        return recipe.model_copy(update={"model": model, "train": train})


def choose_upstream(request: UpstreamRequest, hours: float, machine: Machine) -> UpstreamChoice:
    """Choose for a training set of `hours`. If no encoder fits in the budget, take the cheapest."""
    context = (
        f"for about {60 * hours:,.0f} minutes of audio, {machine.describe()} "
        f"and a budget of {request.minutes:g} minutes"
    )
    fine_tuning_hours = FINE_TUNING_FORWARD_PASSES * hours
    large_candidates = [W2V_BERT] if machine.gpu_memory_gb >= MIN_FINE_TUNING_GPU_GB else []
    if request.finetunes:
        candidates = _keep_layers([*large_candidates, *WHISPER_CANDIDATES], request.layer_count)
        candidate = _find_affordable(candidates, fine_tuning_hours, machine, request.minutes)
        return _create_fine_tuning(candidate or candidates[-1], context, adds_lora=False)
    if request.finetunes is None and large_candidates:
        candidates = _keep_layers(large_candidates, request.layer_count)
        if candidate := _find_affordable(candidates, fine_tuning_hours, machine, request.minutes):
            return _create_fine_tuning(candidate, context, adds_lora=True)

    candidates = _keep_layers(list(WHISPER_CANDIDATES), request.layer_count)
    cached_hours, max_minutes = request.speed_count * hours, MAX_CACHING_FRACTION * request.minutes
    candidate = _find_affordable(candidates, cached_hours, machine, max_minutes) or candidates[-1]
    caching_minutes = candidate.estimate_forward_minutes(cached_hours, machine)
    head_minutes = float(f"{request.minutes - min(caching_minutes, max_minutes):.3g}")
    method = (
        f"frozen. Caching its output takes about {caching_minutes:.1f} minutes, and the head trains for "
        f"{head_minutes:g}{', which exceeds the budget' if caching_minutes > max_minutes else ''}"
    )
    return UpstreamChoice(
        description=_describe(candidate, context, method),
        overrides={"model": _create_model_overrides(candidate), "train": {"minutes": head_minutes}},
    )


def _keep_layers(candidates: list[Candidate], layer_count: int | None) -> list[Candidate]:
    """If no model has `layer_count` layers, the first remains, and checking its config gives the error."""
    if not layer_count:
        return candidates
    deep_enough = [candidate for candidate in candidates if candidate.total_layer_count >= layer_count]
    return [candidate._replace(layer_count=layer_count) for candidate in deep_enough or candidates[:1]]


def _find_affordable(
    candidates: list[Candidate], hours: float, machine: Machine, max_minutes: float
) -> Candidate | None:
    for candidate in candidates:
        if candidate.estimate_forward_minutes(hours, machine) <= max_minutes:
            return candidate
    return None


def _create_fine_tuning(candidate: Candidate, context: str, adds_lora: bool) -> UpstreamChoice:
    model = _create_model_overrides(candidate) | {"encoder": {"block": UPSTREAM_BLOCK}, "normalize": "none"}
    return UpstreamChoice(
        description=_describe(candidate, context, "fine-tuned with LoRA" if adds_lora else "fine-tuned"),
        overrides={"model": model},
        train_defaults={"lora": {"rank": 16}, "batch_s": FINE_TUNING_BATCH_S} if adds_lora else {},
    )


def _create_model_overrides(candidate: Candidate) -> NestedDict:
    return {"upstream": {"name": candidate.hub_id, "layers": candidate.layer_count}}


def _describe(candidate: Candidate, context: str, method: str) -> str:
    return (
        f"Chose {context}: {candidate.layer_count} of the {candidate.total_layer_count} encoder layers of "
        f"{candidate.hub_id}, {method}. Its download has {candidate.download_mb:,} MB, and its licence is "
        f"{candidate.licence}."
    )
