"""A silo's features for discovery: the shared track's, then the collaborative ones, then places' trends."""

import numpy as np

from fedkg.tasks.poi.common import discovery_set
from fedkg.tasks.poi.common.discovery_set import DiscoverySet
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.personal.collaborative_features import COLLABORATIVE_FEATURES, CollaborativeSet

TREND_HOURS = {"trend_of_days": 48, "trend_of_weeks": 336, "trend_of_months": 2160}
FEATURES = (*discovery_set.FEATURES, *COLLABORATIVE_FEATURES, *TREND_HOURS)


class SiloDiscoverySet(CollaborativeSet, DiscoverySet):
    """Its profiles add the silo's other users to the released ones."""

    def profile_rows(self) -> Array:
        index = self.index
        own = self.without_user(index.profiles, index.profile_rows(self.own_rows))
        rows: Array = self.released_profiles + own
        return rows

    def mean_context(self) -> Array:
        return super().mean_context() if len(self.place_index.profiles.place) else self.index.mean_context

    def trends(self) -> Array:
        """By span, the log lift of first visits just before the query, over the silo's pace at that time."""
        hours, place = self.queries.hours.take(self.choice.rows), self.place.take(self.slots)
        visits, shares = self.index.first_visits(place, hours, np.array(list(TREND_HOURS.values())))
        lifts: Array = 2 * np.log((visits + 1) / (shares[..., None] * self.visitors.take(self.slots) + 1))
        return lifts

    def candidate_features(self) -> list[Array]:
        return [*super().candidate_features(), self.trends()]
