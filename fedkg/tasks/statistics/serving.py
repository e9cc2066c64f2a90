"""`POST /statistics`: the rows of a finished job's answer."""

import math
from typing import Any

import numpy as np
from pydantic import Field

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tables.names import shown
from fedkg.tasks.statistics.common.estimates import Estimates
from fedkg.tasks.statistics.personal.model import StatisticsModel


class Request(Settings):
    query: str | None = Field(default=None, max_length=1000, description="One query's name. By default, all.")


class Response(Settings):
    rows: list[dict[str, float | str | None]] = Field(
        description="With the columns of the answer's CSV. A blank or unbounded figure is null."
    )


def answer(model: StatisticsModel, table: Any, request: Request) -> Response:
    figures = [each for each in model.estimates.figures if request.query in (None, each.query.name)]
    if not figures:
        raise InputError(f"the answer has no query {shown(request.query or '')}")
    columns = Estimates(figures, model.estimates.silos).columns()
    cells = (
        [cell if isinstance(cell, str) or math.isfinite(cell) else None for cell in np.asarray(each).tolist()]
        for each in columns.values()
    )
    return Response(rows=[dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)])
