"""A bundle's model card. It is built from settings and scores only, so it contains no path or transcript."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from voxmake.config.bundle import BundleSettings

CARD_FILE = "README.md"
SCORES_HEADING = "## Scores"
# Where `add_scores_to_card` inserts its section. Markdown does not display it.
SCORES_MARKER = "<!-- voxmake:scores -->\n"
# The insertion point in stored cards that have no marker. It must not follow changes to CARD_TEMPLATE.
LEGACY_SCORES_ANCHOR = "## Settings"
CARD_TEMPLATE = """\
---
library_name: voxmake
pipeline_tag: automatic-speech-recognition
---

# {title}

{summary}

```sh
voxmake transcribe MODEL recording.wav    # MODEL is this directory, or its id on the Hub
```

{scores_marker}## Settings

```yaml
{settings}```
"""


def create_model_card(
    title: str, summary: str, settings: BundleSettings, training: Mapping[str, Any] | None = None
) -> str:
    """Return a card without scores. The sections of `training` are listed after the bundle's settings."""
    all_settings = settings.model_dump(mode="json", exclude={"format"}, exclude_none=True)
    all_settings.update(training or {})
    settings_yaml = yaml.safe_dump(all_settings, sort_keys=False, default_flow_style=None, width=110)
    return CARD_TEMPLATE.format(
        title=title, summary=summary, scores_marker=SCORES_MARKER, settings=settings_yaml
    )


def add_scores_to_card(card: str, rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """Insert a scores section: a table of `rows`, of which the first is the header, followed by `notes`."""
    header, *body = ("| " + " | ".join(row) + " |" for row in rows)
    delimiter_row = "| --- " * len(rows[0]) + "|"
    section = "\n".join([SCORES_HEADING, "", header, delimiter_row, *body, "", *notes, "", ""])
    anchor = SCORES_MARKER if SCORES_MARKER in card else LEGACY_SCORES_ANCHOR
    before, separator, after = card.partition(anchor)
    return before + section + separator + after
