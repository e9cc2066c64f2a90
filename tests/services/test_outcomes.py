"""Which shared models a silo takes, and the epsilon on the cards of what it fits from them."""

import json

import pytest

import fedkg
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.storage.checksums import write_checksums
from fedkg.tables.options import ReadOptions
from fedkg.task.card import CARD_FILE
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, personal
from fedkg_silo.metrics import SiloMetrics
from fedkg_silo.policy import Policy
from fedkg_silo.shared_model import stored_job
from fedkg_silo.upgrade import correct_cards
from fedkg_silo.versions import Versions
from stand_ins import StandInCoordinator, set_policy

pytestmark = pytest.mark.promises


@pytest.fixture
def hub(tmp_path):
    hub = StandInCoordinator(tmp_path)
    hub.refits = []
    for worker in hub.workers.values():
        worker.refit = lambda shared: hub.refits.append(shared.job_hash)
    return hub


def refitted(home):
    version = personal.refresh(home, None, force=True)
    return Versions(home, "poi").cards()[version].guarantee


def together(*epsilons):
    return pytest.approx(epsilon_of(sum(cost_of(epsilon, 1e-6) for epsilon in epsilons), 1e-6))


def test_a_card_covers_every_job_that_the_silo_knows_of_whatever_is_declared(hub):
    hub.form()
    hub.step("a", 0)
    for name in "ad":
        hub.hand_over(name)
    assert refitted(hub.homes["d"]).epsilon == together(4)
    hub.plan(epsilon=1, colluders=2)
    for name in "ad":
        hub.hand_over(name)
        stated = refitted(hub.homes[name])
        assert (stated.epsilon, stated.colluders) == (together(4, 1), 1)
    scraped = SiloMetrics(hub.homes["d"], hub.workers["d"]).registry.collect()
    [shown] = next(metric.samples for metric in scraped if metric.name == "fedkg_silo_model_epsilon")
    assert (shown.value, shown.labels["c"]) == (together(4, 1), "1")


def test_a_card_covers_the_jobs_on_the_silos_other_data_sets_which_may_hold_the_same_users(hub):
    home, export = hub.homes["a"], hub.data / "export.csv"
    export.write_bytes((hub.data / "silos/a.csv").read_bytes())
    datasets.register(home, datasets.examine(export, ReadOptions(), task="poi", name="export"))
    hub.hand_over("a")
    hub.plan(epsilon=1, dataset="export")
    hub.hand_over("a")
    version = personal.refresh(home, "export", force=True)
    assert Versions(home, "export").cards()[version].guarantee.epsilon == together(4, 1)


def test_a_card_keeps_declared_ancestors_that_the_silo_never_saw_and_counts_none_twice(hub):
    hub.plan(epsilon=1, colluders=2)
    hub.hand_over("d", cost=cost_of(4, 1e-6), colluders=1)
    hub.plan(epsilon=2, colluders=2)
    hub.hand_over("d", cost=cost_of(4, 1e-6) + cost_of(1, 1e-6), colluders=1)
    hub.plan(epsilon=3, colluders=2)
    hub.hand_over("d")
    stated = refitted(hub.homes["d"])
    assert (stated.epsilon, stated.colluders) == (together(4, 1, 2, 3), 1)


def test_an_outcome_is_taken_only_from_a_job_that_the_policy_would_accept(hub):
    home = hub.homes["d"]
    hub.plan(groups=2)
    for change, reason in [
        ({"epsilon_per_job": 1}, wire.OVER_JOB_CAP),
        ({"epsilon_total": 1}, wire.OVER_TOTAL_CAP),
        ({"least_colluders": 2}, wire.TOO_FEW_COLLUDERS),
        ({"max_groups": 1}, wire.TOO_MANY_GROUPS),
        ({"datasets": []}, wire.NOT_ON_OFFER),
        ({"approve_jobs": True}, wire.AWAITING_APPROVAL),
    ]:
        home.policy_path.write_text(Policy(**change).to_toml())
        assert hub.hand_over("d").refused == reason
    home.journal.append("approve", job=hub.hash.hex())
    for cost, colluders in (float("nan"), 1), (-1, 1), (1e9, 1), (1, 0):
        assert hub.hand_over("d", cost=cost, colluders=colluders).refused == wire.MALFORMED
    assert not stored_job(home, "poi") and not hub.refits
    assert hub.hand_over("d").HasField("accepted")
    assert hub.refits == [stored_job(home, "poi")] == [hub.hash]


def test_neither_outcomes_nor_repeated_steps_force_endless_refits(hub):
    set_policy(hub.homes["d"], jobs_per_day=2)
    jobs = []
    for _ in range(3):
        hub.plan()
        jobs.append((hub.text, hub.hash))
    for hub.text, hub.hash in jobs * 3:
        hub.hand_over("d")
    assert hub.refits == [job for _, job in jobs[:2]]

    hub.refits.clear()
    hub.plan(task_settings={"rounds": 3, "steps": 1, "refit_each_round": True})
    hub.form()
    after = next(step.index for step in hub.job.spec.steps if hub.job.spec.personalises_after(step)) + 1
    assert all(hub.step("a", after).HasField("release") for _ in range(3))
    assert hub.refits == [hub.hash]


def test_cards_from_the_first_release_are_raised_to_what_the_log_shows(hub):
    """Rebuilds the log of a silo that took no part in two jobs, as the first release wrote it."""
    home, versions = hub.homes["d"], Versions(hub.homes["d"], "poi")
    for _ in range(2):
        hub.plan()
        hub.hand_over("d")
        folder = versions.path(personal.refresh(home, None, force=True))
        card = json.loads((folder / CARD_FILE).read_text())
        card["guarantee"]["epsilon"] = 0.0
        (folder / CARD_FILE).write_text(json.dumps(card))
        write_checksums(folder)
    entries = [entry for entry in home.journal.entries() if entry.event != "receive"]
    home.database.run("DELETE FROM journal")
    for entry in entries:
        home.journal.append(entry.event, **{k: v for k, v in entry.fields.items() if k != "cards_corrected"})
    hub.restart("d")
    correct_cards(hub.homes["d"], "poi")
    versions = Versions(hub.homes["d"], "poi")
    assert [card.guarantee.epsilon for card in versions.cards().values()] == [together(4), together(4, 4)]
    assert fedkg.load(versions.in_use()).card.guarantee.epsilon == together(4, 4)
    assert refitted(hub.homes["d"]).epsilon == together(4, 4)
