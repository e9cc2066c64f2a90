"""`POST /predict`: the target of some rows."""

import math
from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictFloat

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tables.limits import MAX_CELL_CHARACTERS
from fedkg.tables.names import key, shown
from fedkg.tables.typed import spell
from fedkg.task.tabular.data.table import Column, RowTable
from fedkg.task.tabular.personal.model import TabularModel

Text = Annotated[str, Field(max_length=MAX_CELL_CHARACTERS)]


class Request(Settings):
    rows: list[dict[Text, StrictFloat | StrictBool | Text | None]] = Field(
        min_length=1, max_length=10_000, description="Each row's cells by column; null is a blank."
    )


class Prediction(Settings):
    prediction: float | str = Field(
        description="The probability of the positive class, the most probable class, or the expected number."
    )
    probabilities: dict[str, float] | None = Field(description="For multiclass, by class.")


class Response(Settings):
    predictions: list[Prediction] = Field(description="One for each row, in their order.")


def example(model: TabularModel | None) -> dict[str, Any]:
    kinds = model.metadata.kinds if model else {"a_number": "number", "a_text": "text"}
    return {"rows": [{name: 1 if kind == "number" else "text" for name, kind in kinds.items()}]}


def answer(model: TabularModel, table: RowTable, request: Request) -> Response:
    rows = [{key(name): cell for name, cell in row.items()} for row in request.rows]
    columns = {}
    for name, kind in model.metadata.kinds.items():
        names = key(name), key(model.metadata.titles.get(name, name))
        cells = []
        for number, row in enumerate(rows):
            if not (found := next((each for each in names if each in row), None)):
                raise InputError(f"rows.{number} lacks the column {shown(name)}; send null for a blank")
            cells.append(spell(row[found], None).strip())
        columns[name] = column = Column.of(cells)
        for cell, value in zip(cells, column.parsed, strict=True) if kind == "number" else ():
            if math.isinf(value):
                raise InputError(f"column {shown(name)} holds numbers, not {shown(cell)}")
    result = model.predict_table(RowTable(unit=Column.of([""] * len(rows)), columns=columns))
    by_class = result.probabilities.items()
    return Response(
        predictions=[
            Prediction(prediction=value, probabilities={name: each[at] for name, each in by_class} or None)
            for at, value in enumerate(result.prediction.tolist())
        ]
    )
