"""The settings of a recipe that determine how an input manifest is parsed."""

from voxmake.config.base import Settings
from voxmake.config.data import ColumnRole


class ManifestOptions(Settings):
    columns: tuple[tuple[ColumnRole, str], ...] = ()
    sheet: str | None = None
    allow_commands: bool = False
    window_s: float = 0.0  # consecutive segments are joined up to this duration
    needs_text: bool = True
    # Values of the `split` and `lang` columns whose rows belong to another split or experiment.
    skipped_splits: tuple[str, ...] = ()
    skipped_languages: tuple[str, ...] = ()
    # Values of the `lang` column that no experiment reads. Their rows are reported as left out.
    unlisted_languages: tuple[str, ...] = ()


DEFAULT_OPTIONS = ManifestOptions()
