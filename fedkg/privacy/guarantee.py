"""An epsilon never stands alone: it is always shown with its delta, its unit and c."""

from fedkg.service.settings import Settings


class Guarantee(Settings):
    epsilon: float
    delta: float
    unit: str
    colluders: int

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:.3g} {self.conditions}"

    @property
    def conditions(self) -> str:
        return f"(delta {self.delta:g}, unit: {self.unit}, c = {self.colluders})"


def in_brief(guarantee: Guarantee | None) -> str:
    """For a `repr`, whose object holds the conditions."""
    return f"epsilon {guarantee.epsilon:.3g}" if guarantee else "no privacy"
