"""The gain from joining, as a silo measured it. It depends on the data, and never leaves the silo."""

import math
from collections.abc import Sequence
from typing import Literal

from fedkg.service.settings import Settings

NO_GAIN = "no measurable gain"


class GainPart(Settings):
    """For all held-out rows, or for one slice of them."""

    name: str
    units: int
    rows: int
    alone: float
    joined: float
    gain: float
    """Positive where the joined model did better, whichever way the metric runs."""
    margin: float
    """Half the width of the gain's interval."""

    @property
    def interval(self) -> tuple[float, float]:
        return self.gain - self.margin, self.gain + self.margin

    @property
    def verdict(self) -> str:
        return "better" if self.gain > self.margin else "worse" if self.gain < -self.margin else NO_GAIN

    def written(self, value: float, sign: str = "") -> str:
        """With three decimals, or as many as the margin needs."""
        decimals = min(max(math.ceil(-math.log10(self.margin or 1e-3)), 3), 6)
        return f"{value:{sign}z,.{decimals}f}"


class Gain(Settings):
    format: Literal[1] = 1
    metric: str
    meaning: str
    """The metric in a few words, as in "the forecast error"."""
    higher_is_better: bool
    explanation: str
    parts: tuple[GainPart, ...]
    """The whole, then the slices. Empty if the silo had too little data to tell."""

    @property
    def shows_a_gain(self) -> bool:
        return any(part.verdict == "better" for part in self.parts)

    @property
    def sentence(self) -> str:
        if not self.parts:
            return "There is too little data to tell whether joining helped."
        whole, *slices = self.parts
        opening = {
            "better": "Joining helped",
            "worse": "Joining did harm",
            NO_GAIN: "No measurable gain overall",
        }
        differing = [part for part in slices if part.verdict not in (NO_GAIN, whole.verdict)]
        direction = "higher" if self.higher_is_better else "lower"
        return (
            f"{opening[whole.verdict]}: {self.meaning} ({self.metric}, {direction} is better) is "
            f"{_both(whole)}"
            + "".join(f"; for {part.name} it is {part.verdict}, {_both(part)}" for part in differing)
            + "."
        )


def _both(part: GainPart) -> str:
    return f"{part.written(part.joined)} against {part.written(part.alone)} alone"


def over_silos(gains: Sequence[Gain]) -> Gain:
    """Means weighted by held-out rows. Silos have their own units, so their margins add in quadrature."""
    by_name: dict[str, list[GainPart]] = {}
    for part in (part for gain in gains for part in gain.parts):
        by_name.setdefault(part.name, []).append(part)
    return gains[0].model_copy(update={"parts": tuple(map(_mean, by_name.values()))})


def _mean(parts: Sequence[GainPart]) -> GainPart:
    rows = sum(part.rows for part in parts)
    means = {
        name: sum(getattr(p, name) * p.rows for p in parts) / rows for name in ("alone", "joined", "gain")
    }
    margin = math.hypot(*(part.margin * part.rows / rows for part in parts))
    return GainPart(name=parts[0].name, units=sum(p.units for p in parts), rows=rows, margin=margin, **means)
