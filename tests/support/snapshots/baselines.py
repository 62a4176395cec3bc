"""The table of baselines, and the settings classes that it must cover."""

import importlib
import inspect
from typing import get_args

from voxmake.config.base import Settings
from voxmake.config.baselines import BASELINES, NO_BASELINE
from voxmake.config.bundle import BundleSettings
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS


def describe_baselines():
    return {
        name: {key: baseline for key, baseline in section.items() if baseline is not NO_BASELINE}
        for name, section in BASELINES.items()
    }


def get_stage_parameters(stage_name):
    return inspect.signature(importlib.import_module(f"voxmake.pipeline.stages.{stage_name}").run).parameters


def list_hashed_classes():
    """List the settings classes that a stage's arguments or a bundle can contain."""
    annotations = [BundleSettings]
    for stage_name in STAGE_SPECS:
        annotations += [parameter.annotation for parameter in get_stage_parameters(stage_name).values()]
    classes = []
    while annotations:
        annotation = annotations.pop()
        if get_args(annotation):
            annotations += get_args(annotation)
        elif inspect.isclass(annotation) and issubclass(annotation, Settings) and annotation not in classes:
            classes.append(annotation)
            annotations += [field.annotation for field in annotation.model_fields.values()]
    return classes
