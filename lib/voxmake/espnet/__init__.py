"""Replacements for ESPnet's inference classes, so that a script needs only a different import."""

from voxmake.espnet.s2t_inference import Speech2TextGreedySearch
from voxmake.espnet.segmentation import CTCSegmentation
from voxmake.espnet.speech2text import Speech2Text

__all__ = ["CTCSegmentation", "Speech2Text", "Speech2TextGreedySearch"]
