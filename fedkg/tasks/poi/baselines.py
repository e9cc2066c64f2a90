"""The methods without privacy. `alone` and `pooled` are the personal model, given one silo's data or all."""

from collections.abc import Callable, Mapping, Sequence

from fedkg.tasks.interface import Context, Fit
from fedkg.tasks.poi import personal, published
from fedkg.tasks.poi.check_ins import CheckIns
from fedkg.track import State


def train(
    method: str,
    tables: Mapping[str, CheckIns],
    context: Context,
    train_shared: Callable[[Sequence[CheckIns]], State],
) -> Mapping[str, Fit]:
    if method == "alone":
        return {name: personal.fit(table, context, None, None) for name, table in tables.items()}
    if method == "pooled":
        return dict.fromkeys(tables, personal.fit(CheckIns.concatenate(tables.values()), context, None, None))
    return published.train(method, tables, context)
