"""The settings of pseudo-labelling."""

from typing import Annotated

from pydantic import Field, PositiveInt

from voxmake.config.base import Settings


class PseudoLabelSettings(Settings):
    rounds: PositiveInt = 3
    """The number of trainings after the first. Each labels `corpus.unlabeled` anew, and repeats the first
    training's schedule, so each takes `train.minutes` again."""
    keep: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The fraction of the model-labelled speech that a round trains on, by duration and most confident
    first"""
    min_transcribed: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The minimum fraction of a round's training audio that is drawn from the transcribed training set"""
