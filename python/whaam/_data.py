"""Data files."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from whaam._model import StrPath


@dataclass(frozen=True)
class Data:
    """A table (CSV, TSV, Excel, JSON Lines, Parquet), an ``.npz``, or a folder of images by class.

    ``label`` names the column or array with the labels, or several columns. ``columns`` feed the
    model, in order: by default all but the labels. ``encoding`` is needed for a table that is not
    UTF-8 and has no byte-order mark.

    ``tokenizer`` and ``preprocess`` name Hugging Face's own files or their folder. ``max_length``
    is the most tokens in an example. ``flip`` and ``crop`` change the images that train at random.
    Whatever is not set is taken from the model, if whaam trained it.
    """

    path: StrPath
    _: KW_ONLY
    label: str | Sequence[str] | None = None
    columns: Sequence[str] | None = None
    encoding: str | None = None
    tokenizer: StrPath | None = None
    max_length: int | None = None
    preprocess: StrPath | None = None
    flip: bool = False
    crop: bool = False
