"""The personal track in a silo. It spends no budget, and nothing that it makes feeds a release."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedkg.errors import is_out_of_memory
from fedkg.privacy.accounting import lineage_guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.service import logs
from fedkg.task.jackknife import measure_gain
from fedkg.task.model import Comparison, Model
from fedkg.task.registry import read_model
from fedkg.task.trial import Joined
from fedkg_silo.home import Home
from fedkg_silo.intake import Intake
from fedkg_silo.lineage import known_jobs, own_units_guarantee
from fedkg_silo.shared_model import SharedModel, no_shared_model, stored_job
from fedkg_silo.upgrade import correct_cards
from fedkg_silo.versions import Versions

OnComparison = Callable[[Comparison], None]


def _log(comparison: Comparison) -> None:
    logs.info("compared with the model in use", **comparison.scores())


def refresh(
    home: Home, name: str | None, *, force: bool = False, gain: bool = False, report: OnComparison = _log
) -> int | None:
    """The new version, or None if the model in use did better. The new data is served either way.

    The gain from joining is measured once for each job, and again if `gain`.
    """
    versions = _versions(home, name)
    # With `force` the data is accepted first, so that the first job's fit can use it.
    if not force and not stored_job(home, versions.dataset.name):
        raise no_shared_model(versions.dataset.name)
    with versions.changing():
        return _Refit(home, versions, strict=True, force=force, gain=gain, report=report).run()


def refit(home: Home, shared: SharedModel) -> int | None:
    """Refits from a shared model that is not stored, because its job is still running."""
    versions = _versions(home, shared.job.spec.dataset)
    with versions.changing():
        return _Refit(home, versions, shared=shared).run()


def is_behind(home: Home, name: str) -> bool:
    """Whether a finished job or an erasure waits for `catch_up`."""
    versions, job = Versions(home, name), stored_job(home, name)
    unfitted = job and (job.hex() != versions.dataset.fitted_job or not versions.in_use())
    return bool(unfitted) or versions.know_forgotten_units()


def catch_up(home: Home, name: str) -> int | None:
    """One refit for all pending jobs and erasures. None if there are none, or another process did it."""
    versions = _versions(home, name)
    with versions.changing():
        versions.prune()
        return _Refit(home, versions).run() if is_behind(home, name) else None


def _versions(home: Home, name: str | None) -> Versions:
    name = home.registry.now().dataset(name).name
    correct_cards(home, name)
    return Versions(home, name)


@dataclass(frozen=True)
class _Refit:
    home: Home
    versions: Versions
    shared: SharedModel | None = None
    strict: bool = False
    force: bool = False
    gain: bool = False
    report: OnComparison = _log

    def run(self) -> int | None:
        try:
            return self._fit_and_promote()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError from error
            raise

    def _fit_and_promote(self) -> int | None:
        home, versions = self.home, self.versions
        # Taken before the file is read, so that a unit which is forgotten meanwhile gets another refit.
        dataset = versions.dataset
        table, _ = Intake(home, dataset.name).accept(strict=self.strict, force=self.force)
        shared = self.shared or SharedModel.stored(home, dataset.name)
        # A new model may learn from the previous one, and so would inherit what that knows.
        previous = None if dataset.pending_erasures else versions.in_use()
        task = shared.job.task
        fit = task.fit(table, shared.job.context, shared.state, read_model(previous) if previous else None)
        if fit.comparison:
            self.report(fit.comparison)
        version = None
        if fit.promotable or self.force:
            lineage = Lineage.of(known_jobs(home, dataset.name).values())
            model = fit.carded(
                task=task.name,
                method="private",
                guarantee=lineage_guarantee(lineage, delta=home.policy.delta, unit=task.unit),
                own_guarantee=own_units_guarantee(home, dataset),
                newest_row=task.describe(table)["last"],
            )
            version = versions.promote(model, forgotten=len(dataset.forgotten))
            logs.info("promoted a model", dataset=dataset.name, version=version)
        elif fit.comparison:
            versions.reject(fit.comparison)
            logs.info("kept the model in use", dataset=dataset.name, version=dataset.version)
        if shared.final:
            home.journal.append("fitted", dataset=dataset.name, job=shared.job_hash.hex())
            if self.gain or dataset.measured_job != shared.job_hash.hex():
                self._record_gain(table, shared, fit.model)
        return version

    def _record_gain(self, table: Any, shared: SharedModel, model: Model) -> None:
        """The model is in use by now, so a failure here must not count as the refit's."""
        job, name, gain = shared.job, self.versions.dataset.name, None
        took_part = self.home.ledger.spent(name) > 0
        try:
            gain = measure_gain(job.task, table, Joined(job.context, shared.state, model, took_part))
        except Exception:
            logs.exception("cannot measure the gain; `silo refresh --gain` tries again", dataset=name)
        fields = {"job": shared.job_hash.hex(), "number": job.spec.number, "gain": gain and gain.model_dump()}
        self.home.journal.append("gain", dataset=name, **fields)
