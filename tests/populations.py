"""Populations of units that a test lists itself."""

from fedkg.privacy.population import Population
from fedkg.task.units import Units


def population_of(track, units, **options):
    listed = Units([unit.id for unit in units], lambda number: units[number].rows)
    return Population(track, listed, seed=0, **options)
