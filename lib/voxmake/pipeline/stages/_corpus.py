"""Logging for the stages that reject utterances of a corpus."""

import logging

import pandas as pd

from voxmake.utils.errors import MAX_ERRORS_SHOWN

log = logging.getLogger(__name__)


def log_rejections(rejected: pd.DataFrame, split: str) -> int:
    """Log each rejection that is an error in the data, the first ones as warnings. Return their count."""
    errors = rejected[rejected["is_fault"]]
    for index, row in enumerate(errors.itertuples()):
        level = logging.WARNING if index < MAX_ERRORS_SHOWN else logging.DEBUG
        subject = row.id or "this"
        log.log(level, "%s, %s: %s is %s: %s. %s", split, row.where, subject, row.action, row.reason, row.fix)
    if len(errors) > MAX_ERRORS_SHOWN:
        log.warning("%s: the job's log lists %d more.", split, len(errors) - MAX_ERRORS_SHOWN)
    return len(errors)
