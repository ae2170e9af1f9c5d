"""Data files."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from whaam._model import StrPath


@dataclass(frozen=True)
class Data:
    """A CSV or TSV table with a header row, or an ``.npz`` of arrays named after the inputs.

    ``label`` names the column or array with the labels, or several columns. ``columns`` feed the
    model, in order: by default those that it was trained on, or else all but the labels.
    ``encoding`` is needed for a table that is not UTF-8 and has no byte-order mark.
    """

    path: StrPath
    _: KW_ONLY
    label: str | Sequence[str] | None = None
    columns: Sequence[str] | None = None
    encoding: str | None = None
