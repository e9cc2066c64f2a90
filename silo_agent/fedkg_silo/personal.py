"""The personal track in a silo. It spends no budget, and nothing that it makes feeds a release."""

from collections.abc import Sequence
from typing import Any

from fedkg.errors import InputError
from fedkg.privacy.accounting import lineage_guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.task.registry import get_task, load
from fedkg_silo import datasets
from fedkg_silo.home import Home
from fedkg_silo.lineage import known_jobs, own_units_lineage
from fedkg_silo.shared_model import SharedModel, stored_job
from fedkg_silo.upgrade import correct_cards
from fedkg_silo.versions import Versions


def refit(home: Home, shared: SharedModel, table: Any, *, force: bool = False) -> int | None:
    """The new version, or None if the model in use did better on the silo's latest data and stays."""
    job = shared.job
    versions = Versions(home, job.spec.dataset)
    correct_cards(home, job.spec.dataset)
    with versions.changing():
        table = datasets.without_forgotten(home, versions.dataset, table)
        in_use = versions.in_use()
        fit = job.task.fit(table, job.context, shared.state, load(in_use) if in_use else None)
        version = None
        if fit.promotable or force:
            lineage = Lineage.of(known_jobs(home, job.spec.dataset).values())
            guarantee = lineage_guarantee(lineage, delta=home.policy.delta, unit=job.task.unit)
            own = own_units_lineage(home, versions.dataset)
            own_guarantee = lineage_guarantee(own, delta=home.policy.delta, unit=job.task.unit)
            newest_row = job.task.describe(table)["last"]
            version = versions.promote(
                fit.carded(
                    task=job.task.name,
                    method="private",
                    guarantee=guarantee,
                    own_guarantee=own_guarantee,
                    newest_row=newest_row,
                )
            )
        if shared.final:
            home.journal.append("fitted", dataset=job.spec.dataset, job=shared.job_hash.hex())
        return version


def refresh(home: Home, name: str | None, *, force: bool = False) -> int | None:
    dataset = home.registry.now().dataset(name)
    shared = SharedModel.stored(home, dataset.name)
    return refit(home, shared, datasets.read(home, dataset, strict=True), force=force)


def forget(home: Home, name: str | None, units: Sequence[str], *, absent: bool = False) -> int | None:
    """Leave these units out from now on, purge every model that may know them, and fit a new one."""
    dataset = home.registry.now().dataset(name)
    table = datasets.read(home, dataset, strict=False)
    unknown = {unit for unit in units if not home.forgotten.contains(dataset, unit)}

    def note_present(unit: str) -> bool:
        unknown.discard(unit)
        return False

    get_task(dataset.task).without(table, note_present)
    if unknown and not absent:
        raise InputError(
            f"{dataset.path} has no id {min(unknown)!r}; if its rows are already deleted, add --absent"
        )
    versions = Versions(home, dataset.name)
    with versions.changing():
        home.forgotten.add(dataset, units)
        versions.prune()
    return (
        refit(home, SharedModel.stored(home, dataset.name), table) if stored_job(home, dataset.name) else None
    )
