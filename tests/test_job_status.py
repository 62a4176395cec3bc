"""State that is read from structured files, and from results that were stored without them."""

import json
import logging
from pathlib import Path

import pytest
from voxmake.config.loading import Config
from voxmake.evaluation.results.card import SCORES_MARKER, add_scores_to_card
from voxmake.evaluation.results.files import NOTES_FILE, RECIPE_FILE, SYNTHETIC_NOTE, is_synthetic
from voxmake.pipeline.planning.job_events import get_events_path
from voxmake.pipeline.planning.jobs import get_job_statuses
from voxmake.pipeline.planning.run_record import RunRecord, RunRequest
from voxmake.pipeline.planning.stage import get_log_path
from voxmake.pipeline.stages import __main__ as stage_runner
from voxmake.utils.errors import StoppedError, UserError

STAGE_PATH = "results/store/index/corpus"
LOG_PATH = get_log_path(STAGE_PATH)


@pytest.fixture
def run_failing_stage(workdir, monkeypatch):
    """Return a function that runs a stage which logs a warning and raises `exception`."""
    LOG_PATH.parent.mkdir(parents=True)
    logger = logging.getLogger("voxmake")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run_stage(exception):
        def run() -> None:
            logger.info("Started.")
            logger.warning("The disk is slow.")
            raise exception

        monkeypatch.setattr("voxmake.pipeline.stages.index.run", run)
        assert stage_runner.main(["index", "--log", str(LOG_PATH)]) != 0
        for handler in logger.handlers:
            handler.close()

    return run_stage


def get_job_status():
    request = RunRequest(
        stage_paths=[STAGE_PATH], requested_at=0, host="", process_id=0, process_created_at=0, on_slurm=False
    )
    (job,) = get_job_statuses(RunRecord(requests=[request], inputs={STAGE_PATH: []}), is_live=False)
    return job.state, job.detail


@pytest.mark.parametrize(
    ("exception", "state", "message"),
    [
        (UserError("Cannot read 'Interrupted.wav'."), "failed", "Cannot read 'Interrupted.wav'."),
        (OSError("100% of the quota is used."), "failed", "100% of the quota is used."),
        (
            RuntimeError("No memory.\nTry less."),
            "failed",
            "The stage crashed. RuntimeError: No memory.\nTry less.",
        ),
        (StoppedError("Received SIGTERM."), "stopped", "Received SIGTERM."),
        (KeyboardInterrupt(), "stopped", "Interrupted."),
    ],
)
def test_the_state_follows_the_exception_type_and_not_the_log(run_failing_stage, exception, state, message):
    run_failing_stage(exception)
    assert message.splitlines()[-1] in LOG_PATH.read_text()
    LOG_PATH.write_text("Text in any format.")
    assert get_job_status() == (state, f"The disk is slow.\n{message}")


def test_a_new_attempt_discards_the_events_of_the_last(run_failing_stage):
    run_failing_stage(StoppedError("Received SIGTERM."))
    LOG_PATH.unlink()  # As Snakemake does.
    run_failing_stage(UserError("The archive is corrupt."))
    assert get_job_status() == ("failed", "The disk is slow.\nThe archive is corrupt.")


def test_processes_that_share_a_log_add_to_its_events_despite_a_partial_line(run_failing_stage):
    run_failing_stage(UserError("Rank 1 is out of memory."))
    with get_events_path(LOG_PATH).open("a") as file:
        file.write('{"kind": "err\n')
    run_failing_stage(UserError("Training failed."))
    assert get_job_status() == ("failed", "The disk is slow.\nRank 1 is out of memory.\nTraining failed.")


@pytest.mark.parametrize(
    ("message", "state"),
    [
        ("Interrupted.", "stopped"),
        ("Training was stopped; see train.log.", "stopped"),
        ("No data.", "failed"),
    ],
)
def test_a_log_without_an_events_file_still_gives_the_state(workdir, message, state):
    LOG_PATH.parent.mkdir(parents=True)
    entries = ["INFO Started.", "WARNING The disk is slow.", f"ERROR {message}"]
    LOG_PATH.write_text("".join(f"2027-01-01 10:00:00,000 {entry}\n" for entry in entries))
    assert get_job_status() == (state, f"The disk is slow.\n{message}")


@pytest.mark.parametrize(("recipe", "expected"), [("an4", False), ("synthetic", True), ("mixed", True)])
def test_synthetic_speech_is_known_from_the_recipe_and_not_the_notes(workdir, recipe, expected):
    synthetic_corpus = {"name": "demo", "reader": "kathbath", "languages": ["urdu"], "synthesis": {}}
    recipes = {
        "synthetic": {"extends": "an4", "corpus": {"synthesis": {}}},
        "mixed": {"extends": "an4", "mix": [synthetic_corpus]},
    }
    Path(RECIPE_FILE).write_text(
        json.dumps(Config({"recipes": recipes}).get_recipe(recipe, "en").to_full_dict())
    )
    Path(NOTES_FILE).write_text("" if expected else SYNTHETIC_NOTE)
    assert is_synthetic(workdir) == expected


@pytest.mark.parametrize("ending", [f"{SCORES_MARKER}## Configuration\n", "## Settings\n", ""])
def test_scores_are_inserted_into_current_stored_and_edited_model_cards(ending):
    card = add_scores_to_card(f"# Title\n\n{ending}", [["WER"], ["7.5"]], ["A note."])
    assert card == f"# Title\n\n## Scores\n\n| WER |\n| --- |\n| 7.5 |\n\nA note.\n\n{ending}"
