"""The hash that names a speech model's run directory, and the runs that differ from it only in their seed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from voxmake.config.base import compute_hash
from voxmake.config.bundle import RESOLVED_CONFIG_FILE
from voxmake.config.model import ModelSettings
from voxmake.config.resolved import ResolvedConfig, read_resolved_config
from voxmake.config.training import TrainSettings
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS
from voxmake.utils.errors import UserError

SEED_KEY = "train.seed"


@dataclass(frozen=True)
class RunIdentity:
    """Everything that determines a run, before `train.minutes` and `adapt` are resolved."""

    model: ModelSettings
    train: TrainSettings
    data_values: tuple[int | str, ...]  # the vocabulary size, and the digests of the inputs
    explicit_keys: list[str] | None  # the sorted keys that the recipe sets, or None without `adapt`

    def compute_hash(self) -> str:
        version = STAGE_SPECS["train"].version
        return compute_hash(version, self.model, self.train, *self.data_values, *self.explicit_keys or ())

    def compute_replicate_hash(self) -> str:
        """Return a hash that is equal for runs that differ only in `train.seed`."""
        return self._with_seed(0, is_explicit=False).compute_hash()

    def iter_replicate_configs(self, runs_directory: Path) -> Iterator[ResolvedConfig]:
        """Yield the stored configuration of each run that differs from this one only in `train.seed`."""
        for path in sorted(runs_directory.glob(f"*/{RESOLVED_CONFIG_FILE}")):
            try:
                resolved = read_resolved_config(path.parent)
            except (UserError, ValueError):  # An unrelated run's file may be corrupt, or of a later format.
                continue
            if resolved and path.parent.name.endswith(self._list_hashes(resolved.train.seed)):
                yield resolved

    def has_replicates(self, runs_directory: Path) -> bool:
        """Whether the recipe sets a seed, or a run with another seed has started."""
        if self.train.seed or SEED_KEY in (self.explicit_keys or ()):
            return True
        return any(resolved.train.seed for resolved in self.iter_replicate_configs(runs_directory))

    def _list_hashes(self, seed: int) -> tuple[str, ...]:
        """A recipe either sets its seed, or has the default one."""
        return tuple(self._with_seed(seed, is_explicit).compute_hash() for is_explicit in (False, True))

    def _with_seed(self, seed: int, is_explicit: bool) -> Self:
        keys = self.explicit_keys
        if keys is not None:
            keys = sorted({*keys, SEED_KEY} if is_explicit else {*keys} - {SEED_KEY})
        return replace(self, train=self.train.model_copy(update={"seed": seed}), explicit_keys=keys)
