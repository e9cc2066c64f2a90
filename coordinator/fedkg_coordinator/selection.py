"""Who may be in a cohort: backoff for silos at fault, and mutual trust. Nothing here does I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from fedkg_crypto.identity import Identity

Members = Mapping[str, Identity]

_FIRST_BACKOFF_STEPS = 8


class Backoff:
    """Exponential backoff, counted in steps: a silo at fault sits out twice as many each time."""

    def __init__(self) -> None:
        self._faults: Counter[str] = Counter()
        self._until: dict[str, int] = {}
        self._last_fault: dict[str, str] = {}
        self._suspects: list[str] = []

    def add_fault(self, name: str, why: str, step: int) -> None:
        self._until[name] = step + _FIRST_BACKOFF_STEPS * 2 ** min(self._faults[name], 20)
        self._faults[name] += 1
        self._last_fault[name] = why

    def suspect_next(self, members: Iterable[str]) -> None:
        """Masks that fail to cancel do not say whose fault it is, so members are left out in turn."""
        untried = [name for name in members if name not in self._suspects]
        self._suspects = [*self._suspects, *untried[:1]] if untried else []

    def excludes(self, name: str, step: int) -> bool:
        return step < self._until.get(name, 0) or name in self._suspects[-1:]

    def reason(self, name: str) -> str:
        return self._last_fault.get(name, "it may be why masks did not cancel")


def mutually_trusting(
    candidates: Members, trusted: Mapping[str, Collection[str]]
) -> tuple[Members, dict[str, str]]:
    """Drops the silo with the most conflicts, the newest first, until there are none.

    `trusted` has the fingerprints that each silo trusts. Returns those who stay, and why the others do not.
    """
    members, left_out = dict(candidates), {}
    while doubts := [
        (a, b) for a in members for b in members if a != b and members[b].fingerprint not in trusted[a]
    ]:
        conflicts = Counter(name for pair in doubts for name in pair)
        worst = max(reversed(members), key=conflicts.__getitem__)
        doubted, doubters = [b for a, b in doubts if a == worst], [a for a, b in doubts if b == worst]
        left_out[worst] = (
            f"it does not trust {', '.join(sorted(doubted))}"
            if doubted
            else f"it is not trusted by {', '.join(sorted(doubters))}"
        )
        del members[worst]
    return members, left_out
