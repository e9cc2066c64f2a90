"""A privacy guarantee in words. Its strength is given as what the best possible attack could do."""

import math
from statistics import NormalDist

from fedkg.privacy.accounting import cost_of
from fedkg.privacy.guarantee import Guarantee
from fedkg.reports.section import Section, counted

NO_PRIVACY = "This method trains without privacy, for comparison only."
WHAT_LEAVES = (
    "No rows left any silo. Each user's or series' contribution was cut to a fixed size and added to the "
    "others'. Random noise was added, and the result was masked, so that the coordinator could read only the "
    "sum over all silos."
)
NOT_PROTECTED = (
    "A personal model is not private: it knows its silo's data, and stays there. Nor is a silo's overall "
    "pattern hidden, or its rough size, or when it was online. A person who is known to several silos, or "
    "under several ids, is protected less than these figures say."
)
_FALSE_ALARMS = 0.01


def members_found(cost: float) -> int:
    """Of 100, rounded up: the Gaussian trade-off curve (Dong, Roth and Su, 2022) at a cost in mu²."""
    normal = NormalDist()
    return math.ceil(100 * normal.cdf(normal.inv_cdf(_FALSE_ALARMS) + math.sqrt(cost)) - 1e-9)


def cost_behind(guarantee: Guarantee) -> float:
    return cost_of(guarantee.epsilon, guarantee.delta) if guarantee.epsilon else 0.0


def strength(guarantee: Guarantee) -> str:
    return (
        "The best possible attack, trying to tell who is in the data, finds at most "
        f"{members_found(cost_behind(guarantee))} in 100 members at 1 false alarm in 100. Blind guessing "
        "finds 1."
    )


def delta_text(guarantee: Guarantee) -> str:
    return f"1 in {1 / guarantee.delta:,.0f}"


def protection(guarantee: Guarantee) -> list[str]:
    partners = counted(guarantee.colluders, "other silo")
    return [
        f"What is protected: {guarantee.unit}. Whether it is in the data, and what its rows hold, is hidden "
        "from the coordinator, the other silos and anyone who gets the shared model. This holds even if the "
        "attacker knows every other row, and the coordinator is dishonest and colludes with up to "
        f"{partners}.",
        f"How strongly: {strength(guarantee).replace('The', 'the', 1)} In the terms of differential "
        f"privacy, this is epsilon {guarantee.epsilon:.3g} at delta {delta_text(guarantee)}, where lower is "
        f"stronger. Other output gives the number of colluding silos as c = {guarantee.colluders}.",
    ]


def collusion(guarantee: Guarantee, cohorts: list[tuple[int, int]]) -> str:
    """`cohorts` has each one's n and c. With k colluders, (n - k) / (n - c) of the variance is left."""
    cost, more = cost_behind(guarantee), guarantee.colluders + 1
    text = "If too many collude: they can take their own part of the noise out, so protection weakens."
    if not cohorts:
        return text
    if any(more < members - 1 for members, _ in cohorts):
        factor = max((members - c) / max(members - more, 1) for members, c in cohorts)
        found = members_found(cost * factor)
        text += f" With {more} silos on the coordinator's side, the attack finds up to {found} in 100."
    found = members_found(cost * max(max(members - c, 1) for members, c in cohorts))
    return (
        f"{text} If all the others collude, they see one silo's own sums with only its part of the noise, "
        f"and the attack finds up to {found} in 100. They still see no rows."
    )


def privacy_section(guarantee: Guarantee | None, silos: int) -> Section:
    if guarantee is None:
        return Section(title="Privacy", paragraphs=[NO_PRIVACY])
    return Section(
        title="Privacy",
        paragraphs=[
            *protection(guarantee),
            "These figures cover this job and every job that it descends from.",
            collusion(guarantee, [(silos, guarantee.colluders)] if silos > 1 else []),
            f"How: {WHAT_LEAVES.replace('No', 'no', 1)}",
            NOT_PROTECTED,
        ],
    )
