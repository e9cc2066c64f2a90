"""Whatever a coordinator sends, the agent refuses or the masks fail to cancel, and the ledger stays true."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch

from fedkg.engine.snapshot import Part
from fedkg.errors import FedkgError, StateError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import IdentityKey
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import erasure, joining
from fedkg_silo.home import Home
from fedkg_silo.refusal import Refusal
from stand_ins import StandInCoordinator, set_policy

pytestmark = pytest.mark.promises


@pytest.fixture
def hub(tmp_path):
    """Afterwards, every release that left a silo must be in its ledger, once, and within its caps."""
    hub, sent = StandInCoordinator(tmp_path), {name: set() for name in "abcd"}
    ask = hub.ask

    def noting(name, **kind):
        report = ask(name, **kind)
        if report.release.data:
            sent[name].add(sha256(report.release.data).hex())
        return report

    hub.ask = noting
    yield hub
    for name, home in hub.homes.items():
        recorded = [entry.fields["digest"] for entry in home.journal.entries() if entry.event == "release"]
        assert sorted(recorded) == sorted(sent[name])
        assert home.ledger.spent("poi") <= home.ledger.committed("poi") <= cost_of(8, 1e-6)


def weights(hub):
    return next(name for name, tensor in hub.snapshot.state.items() if tensor.is_floating_point())


def test_an_honest_step_adds_up_and_is_charged(hub):
    hub.form()
    assert np.isfinite(hub.total(0, [hub.step(name, 0) for name in "abc"])).all()
    assert hub.homes["a"].ledger.spent("poi") == hub.params(0).cost


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"cost": cost_of(4.1, 1e-6)}, wire.OVER_JOB_CAP),
        ({"epsilon": 4, "delta": 1e-3}, wire.OVER_JOB_CAP),
        ({"colluders": 0}, wire.MALFORMED),
        ({"cost": float("nan")}, wire.MALFORMED),
        ({"task": "../os"}, wire.MALFORMED),
        ({"settings": {"rounds": 10**9}}, wire.MALFORMED),
        ({"settings": {"padding": "x" * 100_000}}, wire.MALFORMED),
        ({"task": "sales"}, wire.NOT_ON_OFFER),
        ({"dataset": "other"}, wire.NOT_ON_OFFER),
        ({"task_version": 99}, wire.VERSION),
        ({"protocol": 99}, wire.VERSION),
    ],
)
def test_a_job_outside_the_policy_is_refused_and_reserves_nothing(hub, changes, reason):
    hub.plan(**changes)
    assert hub.offer("a").refused == hub.propose("a", hub.keys("abc")).refused == reason
    assert hub.homes["a"].ledger.committed("poi") == 0


def test_another_public_table_than_the_pinned_one_is_refused(hub):
    hub.blobs[sha256(hub.public)] = hub.public + b" "
    assert hub.propose("a", hub.keys("abc")).refused == wire.MALFORMED


def test_the_policy_decides(hub):
    home = hub.homes["a"]
    later = datetime.now(UTC) + timedelta(hours=2)
    for changes, reason in [
        ({"least_colluders": 2}, wire.TOO_FEW_COLLUDERS),
        ({"least_colluders": 1, "tasks": ["sales"]}, wire.NOT_ON_OFFER),
        ({"tasks": None, "datasets": []}, wire.NOT_ON_OFFER),
        ({"datasets": None, "least_cohort": 4}, wire.COHORT_TOO_SMALL),
        ({"least_cohort": 3, "hours": [f"{later:%H}:00-{later:%H}:30"]}, wire.OUTSIDE_HOURS),
        ({"hours": None, "approve_jobs": True}, wire.AWAITING_APPROVAL),
    ]:
        set_policy(home, **changes)
        assert hub.propose("a", hub.keys("abc")).refused == reason
    home.journal.append("approve", job=hub.hash.hex())
    assert hub.propose("a", hub.keys("abc")).HasField("offer")
    hub.plan()
    assert hub.offer("a").refused == wire.AWAITING_APPROVAL


def test_a_cohort_must_be_large_enough_and_all_approved(hub):
    stranger = IdentityKey.generate().identity.raw
    assert hub.propose("a", [*hub.keys("ab"), stranger]).refused == wire.UNAPPROVED_MEMBER
    for members in hub.keys("abb"), hub.keys("bcd"), [*hub.keys("ab"), b"short"]:
        assert hub.propose("a", members).refused == wire.BAD_KEYS
    hub.plan(colluders=2, least_cohort=2)
    assert hub.propose("a", hub.keys("abc")).refused == wire.COHORT_TOO_SMALL


def test_a_pair_needs_the_silos_consent_and_each_adds_all_the_noise(hub):
    hub.plan(least_cohort=2)
    assert hub.propose("a", hub.keys("ab")).refused == wire.COHORT_TOO_SMALL
    for name in "ab":
        set_policy(hub.homes[name], least_cohort=2)
    hub.form("ab")
    params = hub.params(0)
    assert hub.total(0, [hub.step(name, 0) for name in "ab"]).any()
    assert params.share_deviation == params.noise_multiplier * params.sensitivity


def test_a_swapped_key_is_refused_and_nothing_is_released(hub):
    offers = [hub.propose(name, hub.keys("abc")).offer for name in "abc"]
    fake = IdentityKey.generate()
    offers[1].key = Handshake(fake, hub.hash, [fake.identity, IdentityKey.generate().identity]).offer.key
    assert hub.ask("a", cohort=wire.Cohort(offers=offers)).refused == wire.BAD_KEYS
    hub.cohort = "abc"
    assert hub.step("a", 0).refused == wire.NO_COHORT


@pytest.mark.parametrize(
    "changes",
    [
        {"noise_multiplier": 0.5},
        {"members": 30},
        {"colluders": 0},
        {"clip": 100.0},
        {"grid": 1e-12},
        {"bits": 64},
        {"size": 10**9},
        {"group": 1},
        {"step": 10**6},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_terms_than_the_jobs_are_refused(hub, changes):
    hub.form()
    assert hub.step("a", 0, **changes).refused == wire.BAD_PARAMS


def test_a_model_that_is_not_finite_huge_or_junk_is_refused(hub):
    hub.form()
    name, state = weights(hub), hub.snapshot.state
    for tensors in (
        {name: torch.full_like(state[name], torch.nan)},
        {name: torch.zeros(10**6)},
        {name: state[name].double()},
        {"extra": torch.zeros(1)},
    ):
        assert hub.step("a", 0, {**state, **tensors}).refused == wire.BAD_MODEL
    part = name.partition(".")[0]
    hub.snapshot.parts[part] = Part(hub.snapshot.parts[part].tensors, b"junk", sha256(b"junk"))
    assert hub.step("a", 0).refused == wire.BAD_MODEL


def test_different_models_for_different_silos_leave_the_masks_on(hub):
    hub.form()
    state = hub.snapshot.state
    other = {**state, weights(hub): state[weights(hub)] + 1}
    with pytest.raises(SecurityError, match="did not cancel"):
        hub.total(0, [hub.step("a", 0, other), hub.step("b", 0), hub.step("c", 0)])


def test_a_repeated_step_gets_the_same_bytes_or_a_refusal(hub):
    hub.form()
    first, state = hub.step("a", 3), hub.snapshot.state
    assert hub.step("a", 3).release == first.release
    assert hub.step("a", 3, {**state, weights(hub): state[weights(hub)] + 1}).refused == wire.STEP_REPEATED
    assert hub.step("a", 2).refused == wire.STEP_REPEATED
    hub.restart("a")
    assert hub.step("a", 4).refused == wire.NO_COHORT
    assert hub.offer("a").accepted.next_step == 4
    hub.form()
    assert hub.step("a", 3).refused == wire.STEP_REPEATED
    assert hub.step("a", 4).HasField("release")


def test_one_group_cannot_be_asked_again_and_groups_are_charged_apart(hub):
    hub.plan(groups=2)
    hub.form()
    assert hub.step("a", 1, group=0).refused == wire.BAD_PARAMS
    assert all(hub.step("a", index).HasField("release") for index in range(3))
    assert hub.homes["a"].ledger.spent("poi") == pytest.approx(hub.params(0).cost + hub.params(2).cost)
    assert hub.homes["a"].job_secret(hub.hash) == Home(hub.homes["a"].folder).job_secret(hub.hash)


def test_two_jobs_cannot_share_what_is_left_and_an_end_returns_only_the_unsent(hub):
    home = hub.homes["a"]
    set_policy(home, epsilon_total=5)
    hub.form()
    hub.step("a", 0)
    spent, first = hub.params(0).cost, (hub.text, hub.hash)
    hub.plan()
    assert hub.offer("a").refused == wire.OVER_TOTAL_CAP
    hub.ask("a", outcome=wire.Outcome(job=first[1]))
    assert home.ledger.committed("poi") == spent
    assert hub.offer("a").HasField("accepted")
    hub.text, hub.hash = first
    assert hub.offer("a").refused == wire.JOB_ENDED


def test_the_ledger_itself_refuses_to_draw_more_than_a_job_reserved(hub):
    hub.form()
    with pytest.raises(Refusal) as refusal:
        hub.homes["a"].ledger.draw(hub.hash, replace(hub.params(0), noise_multiplier=1.0), memoryview(b""))
    assert refusal.value.reason == wire.OVER_JOB_CAP


def test_a_whole_job_costs_its_epsilon_and_the_ledger_outlives_the_agent(hub):
    hub.form()
    assert all(hub.step("a", step.index).HasField("release") for step in hub.job.spec.steps)
    hub.end("a")
    hub.restart("a")
    assert 3.9 < epsilon_of(hub.homes["a"].ledger.committed("poi"), 1e-6) <= 4


def test_withdrawn_trust_holds_from_the_next_step(hub):
    hub.form()
    joining.change_trust(hub.homes["a"], [hub.homes["b"].identity_key.identity.fingerprint], remove=True)
    assert hub.step("a", 0).refused == wire.UNAPPROVED_MEMBER


def test_a_silos_data_changes_nothing_but_the_bytes_of_its_release(hub):
    """One silo is empty, one has bad rows, and all exceed the job's bound on units."""
    path = hub.data / "silos/a.csv"
    path.write_text(path.read_text().partition("\n")[0] + "\n")
    with (hub.data / "silos/b.csv").open("a") as file:
        file.write("b-user-0,not a time,place-1,48,11\nragged\nnew,2025-01-01T00:00:00Z,place-1,999,x\n")
    hub.plan(max_units=1)
    hub.form()
    for index in 0, len(hub.job.spec.steps) - 1:
        reports = [hub.step(name, index) for name in "abc"]
        assert len({report.ByteSize() for report in reports}) == 1
        assert hub.total(index, reports).any()
    assert (
        len({(str(p.datasets), str(p.open_jobs)) for p in (hub.silos[name].status() for name in "abc")}) == 1
    )


def test_a_forgotten_unit_leaves_the_job_that_is_running(hub):
    hub.form()
    erasure.forget(hub.homes["a"], None, ["a-user-0"])
    hub.step("a", 0)
    assert list(hub.silos["a"]._current.table.users) == [f"a-user-{n}" for n in range(1, 6)]


@pytest.mark.parametrize("damage", ["missing", "empty", "junk", "edited", "row cut out", "newer format"])
def test_a_missing_or_damaged_ledger_stops_the_silo(hub, tmp_path, damage):
    hub.form()
    for index in range(3):
        hub.step("a", index)
    copy = shutil.copytree(hub.homes["a"].folder, tmp_path / "copy", ignore=shutil.ignore_patterns("ledger*"))
    ledger = copy / "ledger.sqlite"
    if damage in ("empty", "junk"):
        ledger.write_bytes(b"junk" * 2000 if damage == "junk" else b"")
    elif damage != "missing":
        with hub.homes["a"].database.snapshot() as snapshot:
            ledger.write_bytes(snapshot.read())
        home = Home(copy)
        entry = next(entry for entry in home.journal.entries() if entry.event == "release")
        statement = {
            "edited": (
                "UPDATE journal SET body = ? WHERE number = ?",
                json.dumps(entry.fields | {"cost": 0}),
                entry.number,
            ),
            "row cut out": ("DELETE FROM journal WHERE number = ?", entry.number),
            "newer format": ("PRAGMA user_version = 3",),
        }[damage]
        home.database.run(*statement)
    with pytest.raises(StateError):
        Home(copy).ledger.accounts()
    if damage == "missing":
        with pytest.raises(FedkgError, match="is missing"):
            joining.join(copy, hub.homes["a"].credentials(), {})
        assert not ledger.exists()


def test_the_ledger_forgets_nothing_when_its_write_ahead_log_is_lost(hub, tmp_path):
    hub.form()
    hub.step("a", 0)
    copy = shutil.copytree(hub.homes["a"].folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*-wal"))
    assert Home(copy).ledger.spent("poi") == hub.params(0).cost


def test_a_release_that_cannot_be_flushed_does_not_leave(hub):
    hub.form()
    hub.homes["a"].database.run("PRAGMA query_only = ON")
    with pytest.raises(StateError):
        hub.step("a", 0)
    assert not hub.ask("a", more=wire.More(offset=0)).release.data
