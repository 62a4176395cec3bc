"""Keeps a run within `train.minutes` when its steps take longer than they were timed to."""

from voxmake.config.training import TrainSettings
from voxmake.training.state import TrainerState

# The fraction of `train.minutes` for the training loop. The rest is for choosing the settings before it.
LOOP_TIME_FRACTION = 0.96
# A run may start this fraction of its time behind schedule, as its first iteration also fills the caches.
INITIAL_LAG_FRACTION = 0.05
# Until then, start-up costs would be mistaken for slow steps.
MIN_ELAPSED_S = 30.0


def should_skip_step(state: TrainerState, settings: TrainSettings, completed_fraction: float) -> bool:
    """Whether to omit the next step, so that the learning rate schedule catches up with the clock.

    At least every second step is taken, so that a run that was suspended does not lose all the rest.
    """
    if not settings.minutes or state.step % 2 == 0:
        return False
    allowed_fraction = INITIAL_LAG_FRACTION + (1 - INITIAL_LAG_FRACTION) * completed_fraction
    return state.seconds > max(MIN_ELAPSED_S, 60 * settings.minutes * LOOP_TIME_FRACTION * allowed_fraction)
