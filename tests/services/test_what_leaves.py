"""A real silo's releases, read as a coordinator would, and everything else that could leave it."""

import re
from dataclasses import astuple, fields, replace

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor

from federations import QUICK, listening_ports, wait_for
from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError
from fedkg.privacy import release
from fedkg.privacy.accounting import cost_of
from fedkg.tables.options import ReadOptions
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, joining, personal
from fedkg_silo.budget import budgets
from fedkg_silo.policy import Policy
from stand_ins import StandInCoordinator

pytestmark = pytest.mark.promises


@pytest.fixture
def hub(tmp_path):
    return StandInCoordinator(tmp_path)


def last_step(hub, names="abc"):
    """A new job with the same seed. Gives its largest step's params and the silos' reports."""
    hub.plan()
    hub.form(names)
    index = len(hub.job.spec.steps) - 1
    reports = [hub.step(name, index) for name in names]
    for name in names:
        hub.end(name)
    return hub.params(index), reports


def test_an_agents_release_is_masked_and_has_fresh_noise_whatever_the_jobs_seed(hub):
    (params, first), (_, second) = last_step(hub), last_step(hub)
    difference = hub.total(params.step, first) - hub.total(params.step, second)
    assert difference.std() == pytest.approx(2**0.5 * params.total_deviation, rel=0.15)
    alone = np.frombuffer(first[0].release.data, f"<i{params.bits // 8}")
    assert np.median(np.abs(alone)) > 2 ** (params.bits - 3)


def test_no_setting_turns_noise_masks_or_tls_off_and_the_defaults_are_the_promised_ones():
    names = " ".join([*Policy.model_fields, *JobRequest.model_fields])
    assert not re.search("noise|mask|tls|secure|clip|trust|method", names)
    for change in {"epsilon": float("inf")}, {"epsilon": 1e6}, {"delta": 1}, {"colluders": 0}, {"noise": 0}:
        with pytest.raises(InputError):
            JobRequest.parse({"task": "poi"} | change)
    job, policy = JobRequest(task="poi"), Policy()
    assert (job.epsilon, job.delta, job.max_units) == (4, 1e-6, 100_000_000)
    assert (policy.epsilon_per_job, policy.epsilon_total, policy.delta, policy.least_cohort) == (
        4,
        8,
        1e-6,
        3,
    )
    assert cost_of(4, 1e-6) ** 0.5 == pytest.approx(0.8379, abs=1e-4)


def test_a_personal_model_changes_no_release(hub, monkeypatch):
    # Each job has a secret of its own, which would give the second job other samples.
    monkeypatch.setattr("fedkg_silo.home.Home.job_secret", lambda *_: bytes(32))
    monkeypatch.setattr(
        release, "rounded_gaussian", lambda centres, deviation: np.zeros(len(centres), np.int64)
    )
    params, reports = last_step(hub)
    before = hub.total(params.step, reports)
    hub.ask("a", outcome=wire.Outcome(job=hub.hash, spec=hub.text, model=hub.model()))
    assert personal.refresh(hub.homes["a"], None) == 1
    assert before.any() and np.array_equal(hub.total(params.step, last_step(hub)[1]), before)


def test_every_term_of_a_step_and_its_model_go_into_the_masks_key(hub):
    hub.form()
    params = hub.params(0)
    changed = [
        replace(params, **{f.name: v + 1}) for f, v in zip(fields(params), astuple(params), strict=True)
    ]
    requests = {
        params.request(b"model"),
        params.request(b"other"),
        *(each.request(b"model") for each in changed),
    }
    assert len(requests) == len(changed) + 2


def test_c_stays_and_the_shares_grow_when_a_cohort_shrinks(hub):
    hub.form("abcd")
    four = hub.params(0)
    assert hub.step("a", 0).HasField("release")
    hub.form("abc")
    assert hub.step("a", 1, members=4).refused == wire.BAD_PARAMS
    assert hub.step("a", 1).HasField("release")
    three = hub.params(1)
    assert three.colluders == four.colluders
    assert three.share_deviation * three.grid == pytest.approx(
        four.share_deviation * four.grid * (3 / 2) ** 0.5, rel=1e-3
    )


def test_neither_new_data_nor_a_new_name_renews_the_cap(hub, tmp_path):
    home, file = hub.homes["a"], hub.data / "silos/a.csv"
    last_step(hub)
    spent = home.ledger.committed("poi")
    datasets.register(home, datasets.examine(file, ReadOptions(), task="poi", name="again"))
    first, again = budgets(home)
    assert again.epsilon_spent == first.epsilon_spent > 0 and again.epsilon_left == first.epsilon_left
    datasets.register(home, datasets.examine(hub.data / "silos/b.csv", ReadOptions(), task="poi", name=None))
    assert home.ledger.committed("poi") == spent > 0


@pytest.mark.parametrize("entry", ["*", "all", "b", ""])
def test_only_a_fingerprint_grants_trust(hub, entry):
    with pytest.raises(InputError, match="not a fingerprint"):
        joining.change_trust(hub.homes["a"], [entry], remove=False)


def leaves_of(message):
    for field in message.fields:
        if field.message_type:
            yield from leaves_of(field.message_type)
        else:
            yield f"{message.name}.{field.name}", field.type


def test_a_silo_has_no_field_for_an_error_text_a_count_or_a_score():
    """Whoever adds a field must show that it does not depend on the silo's data, and then list it here."""
    leaves = dict(leaves_of(wire.Report.DESCRIPTOR))
    leaves |= leaves_of(wire.Delivery.DESCRIPTOR)
    assert leaves.pop("Report.refused") == FieldDescriptor.TYPE_ENUM
    assert set(leaves) == {
        *(f"Report.{name}" for name in ("session", "leaving", "at_once", "ticket")),
        *(f"SiloStatus.{name}" for name in ("trusted", "open_jobs", "available", "least_colluders")),
        *(f"Dataset.{name}" for name in ("task", "name", "period")),
        *(f"Dataset.cost_{name}" for name in ("left", "per_year", "cap", "per_job")),
        *(f"Expiry.{name}" for name in ("time", "cost")),
        *(f"Offer.{name}" for name in ("identity", "key", "signature", "tally")),
        *(f"Sighting.{name}" for name in ("member", "tallies", "signature")),
        *(f"Piece.{name}" for name in ("offset", "whole_length", "data")),
        "Accepted.next_step",
        "Delivery.ticket",
    }


def test_a_silo_only_dials_out_keeps_its_keys_and_says_what_each_epsilon_means(federation):
    federation.set_up("abc")
    number = federation.submit("--rounds=1", *QUICK)
    federation.finish(number)
    wait_for(lambda: federation.silo("a").registry.now().dataset(None).version)

    def ports(*addresses):
        return {int(address.rpartition(":")[2]) for address in addresses}

    assert listening_ports(federation.services["a"].pid) == ports(federation.metrics["a"])
    assert listening_ports(federation.services[""].pid) == ports(federation.address, federation.metrics[""])

    silo = federation.silo("a")
    outside = [*federation.home("").rglob("*"), federation.folder / "a.invitation"]
    known_outside = b"".join(path.read_bytes() for path in outside if path.is_file())
    for pem in silo.identity_key.to_pem(), silo.credentials().key:
        assert pem.splitlines()[1].encode() not in known_outside
    assert b"a-user-" not in known_outside

    for printed in federation.run("a", "silo", "budget"), federation.admin("jobs"):
        assert (
            re.search(r"1e-06", printed) and "one user with all" in printed and re.search(r"\bc\b", printed)
        )
