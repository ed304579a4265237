"""The questions that a table raises where `rounds=0` scores a stored model: is it like the training rows?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.doubts import Question
from fedsim.data.encoding.new_rows import unlike_training
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.encoding.table_encoder import Part, Scaled, TableEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.tables.cells import Column, canonical
from fedsim.errors import DataError
from fedsim.store.files import read_json

_FEW_GAPS = 0.02


def stored_beside(start: Any) -> dict[str, Any]:
    """Read what a run stored beside the weights in `start`. Empty for other weights."""
    file = Path(str(start)).expanduser().with_suffix(".json")
    return dict(read_json(file)) if file.is_file() else {}


def weights_questions(start: Any, dataset: Dataset) -> Iterator[Question]:
    """Ask about the columns that the encoder beside the weights in `start` would take wrongly."""
    if "encoder" not in (about := stored_beside(start)):
        return
    if not isinstance(encoder := encoder_from_json(about["encoder"]), TableEncoder):
        return
    for part, column, cells in _matched(encoder, dataset):
        if isinstance(part, Scaled) and not part.flag and (share := cells.isna().mean()) > _FEW_GAPS:
            yield Question(
                column.name,
                f"'{column.name}' is missing in {share:.0%} of the rows. The stored model has learnt no gap "
                "there, and would take each for the mean.",
                "Fill them in, or leave those rows out",
            )
    yield from column_questions(encoder, dataset)


def column_questions(encoder: TableEncoder, dataset: Dataset) -> Iterator[Question]:
    """Refuse a column of another kind than the model takes, and ask about other units or categories."""
    for part, column, cells in _matched(encoder, dataset):
        kind = part.column.kind
        fits = column.kind == kind or (kind, column.kind) == ("number", "yes/no")
        if (kind, column.kind) == ("yes/no", "number"):
            fits = cells.dropna().isin((0, 1)).all()
        if isinstance(part, Scaled) and not fits:
            raise DataError(
                f"'{column.name}' is read as {column.kind}, and the stored model takes it as {kind}. Mend "
                "that with dataset.recode."
            )
        if doubt := unlike_training(part, cells):
            yield Question(
                column.name,
                f"In '{column.name}', {doubt}",
                "To match the stored model's rows, use dataset.recode, dataset.convert or dataset.categories",
            )


def _matched(encoder: TableEncoder, dataset: Dataset) -> Iterator[tuple[Part, Column, pd.Series]]:
    """Pair each of the encoder's parts with the table's column of its name, where there is one."""
    table = dataset.preparation
    columns = {canonical(c.name): c for c in table.columns} if isinstance(table, TablePreparation) else {}
    for part in encoder.parts:
        if column := columns.get(canonical(part.column.name)):
            yield part, column, dataset.rows[column.name]
