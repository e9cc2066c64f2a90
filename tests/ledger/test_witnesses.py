"""A restored or copied silo learns from its peers what it has forgotten."""

import shutil

import pytest

from fedkg.errors import InputError, StateError
from fedkg.storage.archive import Passphrase
from fedkg.transport.messages import offer_from_wire, offer_to_wire
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.identity import Identity
from fedkg_crypto.tally import Tally
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import backup, erasure, personal
from fedkg_silo.budget import budgets, charges_in_words
from fedkg_silo.home import Home
from fedkg_silo.lineage import known_jobs
from fedkg_silo.versions import Versions
from roll_call import JOB, epsilon_for
from stand_ins import StandInCoordinator, set_policy

pytestmark = pytest.mark.promises

PASSPHRASE = Passphrase("a passphrase for tests")


def charged(hub):
    return [charge.cost for charge in hub.homes["a"].ledger.charges()]


def test_a_restored_silo_is_charged_what_it_forgot_and_says_so(hub):
    set_policy(hub.homes["a"], epsilon_total=epsilon_for(4))
    hub.run()
    backup.back_up(hub.homes["a"], hub.folder / "backup", PASSPHRASE)
    hub.add([1])
    hub.run(), hub.run()
    assert backup.restore(hub.folder / "backup", hub.folder / "restored", PASSPHRASE) == []
    hub.start_from(hub.folder / "restored")
    hub.plan()
    assert hub.try_to_form() == wire.RECORD_BEHIND and hub.step("a", 0).refused == wire.NO_COHORT
    assert charged(hub) == pytest.approx([2 * JOB])
    home = hub.homes["a"]
    assert budgets(home)[0].epsilon_spent == pytest.approx(epsilon_for(3))
    assert "was restored" in charges_in_words(home)[0]
    assert sum(each.cost for each in known_jobs(home, "poi").values()) == pytest.approx(3 * JOB)
    hub.end_all()
    hub.restart("a")
    assert hub.run() == {0, 1}
    hub.add([2])
    assert [hub.run() for _ in range(5)] == [{1, 2}, {2}, {2}, {2}, set()]
    assert len(charged(hub)) == 1


def test_a_coordinator_cannot_make_the_witnesses_forget_by_overtaking_the_lost_total(hub):
    copy = hub.copy_of_a()
    hub.run(), hub.run()
    hub.start_from(copy)
    for _ in range(20):
        hub.plan()
        offers = [hub.propose(name, hub.keys("abc")).offer for name in "abc"]
        assert not any(hub.ask(name, cohort={"offers": offers}).refused for name in "bc")
        hub.end_all()
    hub.plan()
    assert hub.try_to_form() == wire.RECORD_BEHIND and hub.try_to_form() == 0
    assert charged(hub) == pytest.approx([2 * JOB]) and hub.call(0) == set()


def test_only_totals_that_the_silo_itself_signed_count(hub):
    hub.run()
    hub.plan()
    members, liar = [*map(Identity, hub.keys("abc"))], hub.homes["b"].identity_key
    own, honest = (hub.propose(name, hub.keys("abc")).offer for name in "ac")
    [genuine] = offer_from_wire(honest).sightings[members[0]].tallies
    forged = Tally.sign(liar, 100, 0, [b"new mark"])
    shown = [genuine, forged, Tally(genuine.raw[:64] + forged.raw[64:])]
    lie = offer_to_wire(Handshake(liar, hub.hash, members, seen={members[0]: shown}).offer)
    assert hub.ask("a", cohort={"offers": [own, lie, honest]}).HasField("accepted")
    assert charged(hub) == []


def test_a_copy_from_the_middle_of_a_job_cannot_send_its_steps_again(hub):
    hub.plan()
    hub.try_to_form()
    hub.call(0)
    copy = hub.copy_of_a()
    hub.call(1), hub.call(2)
    hub.start_from(copy)
    assert hub.offer("a").refused == wire.JOB_ENDED
    assert [hub.run(), hub.run()] == [{0}, set()]


def test_a_second_live_copy_is_refused_and_named(hub):
    original = hub.homes["a"], hub.silos["a"]
    hub.start_from(hub.copy_of_a())
    clone = hub.homes["a"], hub.silos["a"]
    hub.homes["a"], hub.silos["a"] = original
    hub.run()
    hub.homes["a"], hub.silos["a"] = clone
    hub.plan()
    assert hub.try_to_form() == hub.offer("a").refused == wire.SECOND_COPY
    assert "second copy" in charges_in_words(clone[0])[0]


def test_witnesses_cannot_catch_a_cohort_in_which_nobody_saw_the_lost_job(tmp_path):
    """The limit that the threat model states. The first cohort with a witness in it makes up for it."""
    hub = StandInCoordinator(tmp_path, "abcde")
    copy = shutil.copytree(hub.homes["a"].folder, tmp_path / "copy")
    hub.form("abc")
    hub.homes["a"] = Home(copy)
    hub.restart("a")
    hub.plan()
    hub.form("ade")
    assert charged(hub) == []
    offers = [hub.propose(name, hub.keys("abe")).offer for name in "abe"]
    assert hub.ask("a", cohort={"offers": offers}).refused == wire.RECORD_BEHIND


def test_what_peers_keep_of_a_silo_does_not_grow(hub):
    for names in ["abd", *["abc"] * 20, "abd", "abd", "abd"]:
        hub.run(steps=1, names=names)
    query = "SELECT count(*) FROM witnessed WHERE member = ?"
    assert [hub.homes[name].database.value(query, *hub.keys("a")) for name in "bcd"] == [1, 1, 1]
    assert charged(hub) == []


def test_a_backup_is_encrypted_holds_no_users_rows_and_restores_a_working_silo(tmp_path):
    hub, file, folder = StandInCoordinator(tmp_path), tmp_path / "backup", tmp_path / "restored"
    home = hub.homes["a"]
    hub.hand_over("a")
    erasure.forget(home, None, ["a-user-0"])
    hub.plan()
    hub.form()
    hub.step("a", 0)
    backup.back_up(home, file, PASSPHRASE)
    assert home.identity_key.to_pem().splitlines()[1].encode() not in file.read_bytes()
    with pytest.raises(StateError, match="already holds a silo"):
        backup.restore(file, home.folder, PASSPHRASE)
    with pytest.raises(InputError):
        backup.restore(file, folder, Passphrase("another passphrase"))
    assert not folder.exists() and backup.restore(file, folder, PASSPHRASE) == [1]
    assert not any(b"a-user-" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    restored = Home(folder)
    assert restored.identity_key.identity == home.identity_key.identity
    assert (budgets(restored)[0].units, budgets(restored)[0].epsilon_spent) == (5, pytest.approx(4))
    assert not Versions(restored, "poi").in_use() and personal.refresh(restored, None)
