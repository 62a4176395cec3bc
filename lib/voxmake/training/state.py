"""The position of a run and the results of its epochs. The field names are stored in checkpoints."""

from collections.abc import Callable

from pydantic import BaseModel

from voxmake.config.training import TrainSettings

FORMAT = 1


class EpochResult(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    epoch: int
    step: int
    seconds: float
    train_loss: float
    valid_loss: float
    valid_accuracy: float | None
    valid_ctc_error: float | None

    def __str__(self) -> str:
        accuracy = "" if self.valid_accuracy is None else f", accuracy {self.valid_accuracy:.1f}%"
        error = "" if self.valid_ctc_error is None else f", CTC token error {self.valid_ctc_error:.1f}%"
        return (
            f"Epoch {self.epoch}, step {self.step}, {self.seconds:.0f} s: "
            f"training loss {self.train_loss:.2f}; validation loss {self.valid_loss:.2f}{accuracy}{error}"
        )


# For each criterion, a key that is lower for a better epoch.
SORT_KEYS: dict[str, Callable[[EpochResult], float]] = {
    "accuracy": lambda result: -(result.valid_accuracy or 0.0),
    "loss": lambda result: result.valid_loss,
    "ctc_error": lambda result: result.valid_ctc_error or 0.0,
    "latest": lambda result: -result.epoch,
}


class TrainerState(BaseModel, ser_json_inf_nan="constants"):
    format: int = FORMAT
    step: int = 0
    seconds: float = 0.0
    epochs: list[EpochResult] = []
    bad_steps: int = 0  # consecutive steps whose loss or gradient was not finite
    restart_steps: list[int] = []  # those after which a collapsed run started again
    skipped_step_count: int = 0  # those among `step` that were omitted to keep to `train.minutes`
    # Within the current epoch:
    steps_taken: int = 0
    loss_sum: float = 0.0
    utterances: int = 0  # the number of examples in `loss_sum`

    @property
    def start_step(self) -> int:
        """The step after which the weights last had their initial values."""
        return max(self.restart_steps, default=0)

    def advance_step(self, is_skipped: bool = False) -> None:
        self.step += 1
        self.steps_taken += 1
        self.skipped_step_count += is_skipped

    def end_epoch(self, result: EpochResult) -> None:
        self.epochs = [*self.epochs, result]
        self.steps_taken, self.loss_sum, self.utterances = 0, 0.0, 0

    def get_best_epochs(self, criterion: str, count: int) -> list[EpochResult]:
        """Return up to `count` epochs, best first. A tie goes to the later epoch."""
        epochs = self.get_current_epochs()
        return sorted(epochs, key=lambda result: (SORT_KEYS[criterion](result), -result.epoch))[:count]

    def get_stop_reason(self, settings: TrainSettings) -> str | None:
        """Return why training has finished, or None if it continues. It finishes only between epochs."""
        if not self.epochs or self.steps_taken:
            return None
        if len(self.epochs) >= settings.epochs:
            return f"all {settings.epochs} epochs are complete"
        if self.step == settings.max_steps:
            return f"all {settings.max_steps} steps are complete"
        best_epoch = min(self.get_current_epochs() or self.epochs[-1:], key=SORT_KEYS["loss"]).epoch
        if settings.patience and len(self.epochs) - best_epoch > settings.patience:
            return f"the validation loss has not improved since epoch {best_epoch}"
        return None

    def get_current_epochs(self) -> list[EpochResult]:
        """Return the epochs since the last restart. Earlier weights cannot be averaged with theirs."""
        return [result for result in self.epochs if not self.restart_steps or result.step > self.start_step]
