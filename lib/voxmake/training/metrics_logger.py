"""Reports a run's metrics: a progress bar, log lines, metrics.tsv and TensorBoard events."""

import logging
import time
from dataclasses import dataclass, field
from datetime import timedelta

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.run_files import METRICS_FILE
from voxmake.training.state import EpochResult, TrainerState
from voxmake.utils.files import write_text

log = logging.getLogger(__name__)

COLUMN_FORMATS = {
    "step": "d",
    "epoch": "d",
    "seconds": ".0f",
    "train_loss": ".3f",
    "valid_loss": ".3f",
    "valid_accuracy": ".2f",
    "valid_ctc_error": ".2f",
    "lr": ".3e",
    "audio_s_per_s": ".1f",  # For a language model, it holds tokens per second.
    "data_wait_percent": ".1f",
    "seconds_left": ".0f",
}
TENSORBOARD_TAGS = {
    column: column.replace("valid_", "valid/")
    for column in COLUMN_FORMATS
    if column not in ("step", "epoch", "seconds")
}
ROW_INTERVAL_S = 60
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left{postfix}"


@dataclass
class _IntervalTotals:
    """Sums since the last row of metrics.tsv."""

    start_time: float = field(default_factory=time.monotonic)
    loss_sum: float = 0.0
    example_count: int = 0
    unit_count: float = 0.0
    wait_s: float = 0.0


class MetricsLogger:
    """A row's throughput and data wait cover all the time since the previous row, validation included.

    Args:
        checkpoints: the run whose directory receives the files.
        state: the state from which training starts.
        completed_fraction: of the run, at that point.
        unit_name: the unit of `record_step`'s `unit_count`.
    """

    def __init__(
        self, checkpoints: CheckpointManager, state: TrainerState, completed_fraction: float, unit_name: str
    ) -> None:
        self.checkpoints = checkpoints
        self.unit_name = unit_name
        self._table_path = checkpoints.directory / METRICS_FILE
        self._truncate_table(state)
        self._event_writer = SummaryWriter(str(checkpoints.directory), purge_step=state.step + 1)
        self._bar = tqdm(
            total=1.0, initial=completed_fraction, desc="train", bar_format=BAR_FORMAT, disable=None
        )
        self._totals = _IntervalTotals()
        self._start_time = self._totals.start_time
        self._initial_seconds = state.seconds
        self._initial_fraction = self._completed_fraction = completed_fraction
        self._learning_rate: float | None = None

    def close(self) -> None:
        self._bar.close()
        self._event_writer.close()

    def record_progress(self, completed_fraction: float, wait_s: float) -> None:
        """Record a training or validation step that waited `wait_s` for its data."""
        self._bar.update(completed_fraction - self._completed_fraction)
        self._completed_fraction = completed_fraction
        self._totals.wait_s += wait_s

    def record_step(
        self,
        step: int,
        epoch: int,
        learning_rate: float,
        loss_sum: float,
        example_count: int,
        unit_count: float,
    ) -> None:
        """Record a training step. The sums and counts are over all ranks."""
        totals, self._learning_rate = self._totals, learning_rate
        totals.loss_sum += loss_sum
        totals.example_count += example_count
        totals.unit_count += unit_count
        self._bar.set_postfix_str(f"step {step}, loss {loss_sum / example_count:.2f}", refresh=False)
        if time.monotonic() - totals.start_time >= ROW_INTERVAL_S:
            throughput = self._write_row(step=step, epoch=epoch)
            level = logging.INFO if self._bar.disable else logging.DEBUG
            mean_loss = totals.loss_sum / totals.example_count
            log.log(level, "Step %d: training loss %.2f; %s", step, mean_loss, throughput)

    def record_epoch(self, result: EpochResult) -> None:
        throughput = self._write_row(**result.model_dump(exclude={"seconds", "train_loss"}))
        log.info("%s; %s", result, throughput)

    def _truncate_table(self, state: TrainerState) -> None:
        """Remove any incomplete row, and the rows after the checkpoint, whose steps will be repeated."""
        path, position = self._table_path, (state.step, len(state.epochs))
        rows = path.read_text().splitlines(keepends=True)[1:] if path.exists() else []
        retained_rows = [
            row for row in rows if row.endswith("\n") and tuple(map(int, row.split("\t")[:2])) <= position
        ]
        write_text(path, "".join(["\t".join(COLUMN_FORMATS) + "\n", *retained_rows]))

    def _write_row(self, **row: float | None) -> str:
        """Append a row and start a new interval. Returns the throughput and the remaining time, as text."""
        totals, self._totals = self._totals, _IntervalTotals()
        now = self._totals.start_time
        interval_s, elapsed_s = now - totals.start_time, now - self._start_time
        progress = self._completed_fraction - self._initial_fraction
        remaining_s = elapsed_s * (1 - self._completed_fraction) / progress if progress else None
        units_per_s = totals.unit_count / interval_s
        row |= {
            "seconds": self._initial_seconds + elapsed_s,
            "train_loss": totals.loss_sum / totals.example_count if totals.example_count else None,
            "lr": self._learning_rate,
            "audio_s_per_s": units_per_s,
            "data_wait_percent": 100 * totals.wait_s / interval_s,
            "seconds_left": remaining_s,
        }
        self.checkpoints.check_owner()
        cells = [
            "" if row.get(column) is None else format(row[column], format_spec)
            for column, format_spec in COLUMN_FORMATS.items()
        ]
        with self._table_path.open("a") as file:
            file.write("\t".join(cells) + "\n")
        for column, tag in TENSORBOARD_TAGS.items():
            if row.get(column) is not None:
                self._event_writer.add_scalar(tag, row[column], row["step"])
        self._event_writer.flush()
        remaining = f", {timedelta(seconds=round(remaining_s))} left" if remaining_s else ""
        return f"{units_per_s:,.0f} {self.unit_name} per second{remaining}"
