"""A silo's answer, as it is saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors.numpy

from fedkg.service.settings import Settings
from fedkg.task.model import Model
from fedkg.tasks.statistics.common.estimates import Estimates, Figures
from fedkg.tasks.statistics.common.intervals import Interval
from fedkg.tasks.statistics.config import Query

_LABEL, _FIGURES, _TABLE = "queries.json", "figures.safetensors", "statistics.csv"


class _Label(Settings):
    format: Literal[1] = 1
    queries: tuple[Query, ...]
    silos: int


@dataclass(frozen=True, eq=False, repr=False)
class StatisticsModel(Model):
    """The consortium's estimates, with one silo's own exact figures beside them. Treat it like the data."""

    estimates: Estimates

    def write(self, folder: Path) -> None:
        figures = self.estimates.figures
        label = _Label(queries=tuple(each.query for each in figures), silos=self.estimates.silos)
        arrays = {str(n): np.array([*f.interval, f.own, f.own_bounded]) for n, f in enumerate(figures)}
        arrays["scaled_down"] = np.array([each.scaled_down for each in figures])
        (folder / _LABEL).write_text(label.model_dump_json(), encoding="utf-8")
        (folder / _FIGURES).write_bytes(safetensors.numpy.save(arrays))
        self.estimates.to_csv(folder / _TABLE)

    @classmethod
    def read(cls, folder: Path) -> Self:
        label = _Label.parse((folder / _LABEL).read_bytes(), folder / _LABEL)
        arrays, figures = safetensors.numpy.load((folder / _FIGURES).read_bytes()), []
        for number, query in enumerate(label.queries):
            *interval, own, own_bounded = arrays[str(number)]
            figures.append(
                Figures(
                    query=query,
                    interval=Interval(*interval),
                    scaled_down=float(arrays["scaled_down"][number]),
                    own=own,
                    own_bounded=own_bounded,
                )
            )
        return cls(Estimates(figures, label.silos))
