"""The ledger in terms of epsilon, for the operator."""

from dataclasses import dataclass

from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.task.registry import get_task
from fedkg_silo.home import Home


@dataclass(frozen=True, kw_only=True)
class Budget:
    dataset: str
    epsilon_spent: float
    epsilon_with_reserved: float
    epsilon_cap: float
    epsilon_left: float
    """The largest epsilon for one more job. Epsilons do not add: two jobs at 4 cost 5.9, not 8."""
    share_left: float
    delta: float
    unit: str
    c: int | None
    """The lowest c among its jobs."""


def budgets(home: Home) -> list[Budget]:
    policy, ledger = home.policy, home.ledger
    cap = cost_of(policy.epsilon_total, policy.delta)
    found = []
    for name, dataset in home.registry.now().datasets.items():
        committed = ledger.committed(name)
        found.append(
            Budget(
                dataset=name,
                epsilon_spent=epsilon_of(ledger.spent(name), policy.delta),
                epsilon_with_reserved=epsilon_of(committed, policy.delta),
                epsilon_cap=policy.epsilon_total,
                epsilon_left=epsilon_of(cap - committed, policy.delta),
                share_left=max(1 - committed / cap, 0.0),
                delta=policy.delta,
                unit=get_task(dataset.task).unit,
                c=min((a.colluders for a in ledger.accounts().values() if a.dataset == name), default=None),
            )
        )
    return found


@dataclass(frozen=True, kw_only=True)
class JobCost:
    job: int
    dataset: str
    open: bool
    releases: int
    epsilon_spent: float
    epsilon_reserved: float
    delta: float
    unit: str
    c: int


def job_costs(home: Home) -> list[JobCost]:
    delta, decisions = home.policy.delta, home.registry.now()
    return [
        JobCost(
            job=account.number,
            dataset=account.dataset,
            open=account.open,
            releases=account.releases,
            epsilon_spent=epsilon_of(account.spent, delta),
            epsilon_reserved=epsilon_of(account.committed, delta),
            delta=delta,
            unit=get_task(decisions.dataset(account.dataset).task).unit,
            c=account.colluders,
        )
        for account in home.ledger.accounts().values()
    ]
