"""Private federated learning across organisations: `simulate` trains, and `load` opens a model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedkg.errors import FedkgError as FedkgError
    from fedkg.simulation import Simulation as Simulation
    from fedkg.simulation import simulate as simulate
    from fedkg.tables.options import ReadOptions as ReadOptions
    from fedkg.task.base import Task as Task
    from fedkg.task.card import ModelCard as ModelCard
    from fedkg.task.context import Context as Context
    from fedkg.task.earlier import Earlier as Earlier
    from fedkg.task.model import Fit as Fit
    from fedkg.task.model import Model as Model
    from fedkg.task.registry import load as load
    from fedkg.task.result import Result as Result
    from fedkg.task.stage import Gradient as Gradient
    from fedkg.task.stage import SparseGradient as SparseGradient
    from fedkg.task.stage import Stage as Stage
    from fedkg.task.stage import Statistic as Statistic
    from fedkg.task.tabular.base import TabularTask as TabularTask
    from fedkg.task.tabular.columns import Number as Number
    from fedkg.task.tabular.columns import Text as Text
    from fedkg.task.tabular.personal.model import Predictions as Predictions
    from fedkg.task.tabular.personal.model import TabularModel as TabularModel
    from fedkg.task.units import Unit as Unit
    from fedkg.task.units import Units as Units
    from fedkg.tasks.poi.personal.model import PlaceModel as PlaceModel
    from fedkg.tasks.poi.personal.model import Recommendations as Recommendations
    from fedkg.tasks.sales.personal.backtest import Backtest as Backtest
    from fedkg.tasks.sales.personal.model import SalesModel as SalesModel
    from fedkg.tasks.sales.personal.results import Forecast as Forecast
    from fedkg.tasks.statistics.common.estimates import Estimates as Estimates
    from fedkg.tasks.statistics.personal.model import StatisticsModel as StatisticsModel

_EXPORTS = {
    "errors": ["FedkgError"],
    "simulation": ["Simulation", "simulate"],
    "tables.options": ["ReadOptions"],
    "task.base": ["Task"],
    "task.card": ["ModelCard"],
    "task.context": ["Context"],
    "task.earlier": ["Earlier"],
    "task.model": ["Fit", "Model"],
    "task.registry": ["load"],
    "task.result": ["Result"],
    "task.stage": ["Gradient", "SparseGradient", "Stage", "Statistic"],
    "task.tabular.base": ["TabularTask"],
    "task.tabular.columns": ["Number", "Text"],
    "task.tabular.personal.model": ["Predictions", "TabularModel"],
    "task.units": ["Unit", "Units"],
    "tasks.poi.personal.model": ["PlaceModel", "Recommendations"],
    "tasks.sales.personal.model": ["SalesModel"],
    "tasks.sales.personal.results": ["Forecast"],
    "tasks.sales.personal.backtest": ["Backtest"],
    "tasks.statistics.common.estimates": ["Estimates"],
    "tasks.statistics.personal.model": ["StatisticsModel"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        # Lazy, so that commands which need no torch do not load it.
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fedkg' has no attribute {name!r}")
        return getattr(importlib.import_module(f"fedkg.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
