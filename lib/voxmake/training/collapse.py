"""Detects a CTC model that has collapsed: it outputs little but blanks, and its loss no longer falls."""

from voxmake.config.training import TrainSettings
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.interfaces import Component
from voxmake.training.state import TrainerState

# In percent. A model that outputs only blanks has 100.
MIN_COLLAPSED_ERROR = 90.0
# Every CTC training starts with a plateau of blanks, which is shorter than this.
MIN_STALLED_STEPS = 400
# The training loss has stalled if it is still above this fraction of its earlier value.
STALLED_LOSS_RATIO = 0.95
# A training loss below this fraction of the validation loss is overfitting, which a restart does not help.
OVERFITTED_LOSS_RATIO = 0.5
# A later restart would leave too few steps.
MAX_COMPLETED_FRACTION = 0.6
RESTART_LR_FACTOR = 1 / 3
COLLAPSE_MESSAGE = "Training has collapsed: almost every token is wrong, and the loss no longer falls."


def should_restart(state: TrainerState, settings: TrainSettings, completed_fraction: float) -> bool:
    """Whether the run, whose latest epoch has just ended, has collapsed and may start again."""
    if len(state.restart_steps) >= settings.max_restarts or completed_fraction > MAX_COMPLETED_FRACTION:
        return False
    return has_collapsed(state)


def has_collapsed(state: TrainerState) -> bool:
    """Whether almost every token of the latest epoch is wrong, and the training loss has stalled."""
    epochs = state.get_current_epochs()
    if not epochs:
        return False
    latest = epochs[-1]
    earlier = [epoch for epoch in epochs if epoch.step <= latest.step - MIN_STALLED_STEPS]
    return (
        bool(earlier)
        and (latest.valid_ctc_error or 0.0) >= MIN_COLLAPSED_ERROR
        and latest.train_loss > STALLED_LOSS_RATIO * earlier[-1].train_loss
        and latest.train_loss > OVERFITTED_LOSS_RATIO * latest.valid_loss
    )


def describe_collapse(state: TrainerState, settings: TrainSettings, model: TrainableModel) -> str:
    """Return the warning for a collapsed run that does not restart, with the settings to change."""
    optimizer = settings.optimizer
    uses_muon = optimizer.type == "muon" and model.get_hidden_matrices()
    key, learning_rate = ("muon_lr", optimizer.muon_lr) if uses_muon else ("lr", optimizer.lr)
    lower_rate = learning_rate * RESTART_LR_FACTOR ** (len(state.restart_steps) + 1)
    remedies = [f"lower train.optimizer.{key} to {lower_rate:.1g}", "raise train.optimizer.warmup_steps"]
    trains_pretrained_layers = any(
        isinstance(child, Component) and child.is_pretrained for child in model.children()
    )
    if trains_pretrained_layers and not (settings.lora or settings.top_layers):
        remedies.append("train less of the pretrained model, with train.lora or train.top_layers")
    return (
        f"{COLLAPSE_MESSAGE} Check that the transcripts belong to the audio. If so, {', or '.join(remedies)}."
    )


def describe_unfinished_learning(state: TrainerState, settings: TrainSettings) -> str | None:
    """Return a warning if a finished run has never left the initial plateau of blanks."""
    errors = [epoch.valid_ctc_error or 0.0 for epoch in state.get_current_epochs()]
    if min(errors, default=0.0) < MIN_COLLAPSED_ERROR:
        return None
    latest = state.epochs[-1]
    if not latest.train_loss > OVERFITTED_LOSS_RATIO * latest.valid_loss:
        return None
    return (
        f"Almost every token is still wrong after {state.step} steps. A CTC model starts by emitting only "
        f"blanks, and needs more steps: raise train.{'minutes' if settings.minutes else 'epochs'}, or lower "
        "train.batch_s."
    )
