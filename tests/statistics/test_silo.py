"""What a silo accepts, counts and keeps in a statistics job."""

import pandas as pd
import pytest

from fedkg.engine.job import Job
from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError
from fedkg.privacy.accounting import cost_of
from fedkg.tables.options import ReadOptions
from fedkg_crypto.hashing import sha256
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import answers, datasets, participation
from fedkg_silo.shared_model import stored_job
from stand_ins import StandInCoordinator, set_policy

pytestmark = pytest.mark.promises

ROWS = {"name": "rows", "measure": "rows", "max_rows": 14}


@pytest.fixture
def hub(tmp_path):
    hub = StandInCoordinator(tmp_path, "abc")
    hub.blobs[sha256(b"")] = b""
    for home in hub.homes.values():
        set_policy(home, query_datasets=["poi", "plain"], epsilon_per_year=50)
    return hub


def plan(hub, number=1, query=ROWS, dataset="poi", **choices):
    request = JobRequest(task="statistics", dataset=dataset, settings={"queries": [query]}, **choices)
    spec = request.fix(number=number, cost=cost_of(4, 1e-6), public=b"", roster_size=3)
    hub.text, hub.job = spec.to_bytes(), Job(spec, b"")
    hub.hash, hub.snapshot = sha256(hub.text), hub.job.start().for_silos
    return hub


def test_only_a_data_set_that_the_policy_names_is_offered_and_only_its_registered_columns(hub, tmp_path):
    home = hub.homes["a"]

    def offered():
        return [(each.task, each.name) for each in hub.silos["a"].status().datasets]

    assert offered() == [("poi", "poi"), ("statistics", "poi")]
    for name, kind in ("user_id", {"values": ["a-user-0"]}), ("timestamp", {"edges": [0, 2e9]}):
        query = ROWS | {"by": [{"name": name, **kind}], "max_groups": 1}
        assert plan(hub, query=query).offer("a").refused == wire.NO_SUCH_COLUMN
    (file := tmp_path / "plain.csv").write_text("unit_id,x\n1,2\n")
    datasets.register(home, datasets.examine(file, ReadOptions(), task="tabular", name="plain"))
    assert plan(hub, dataset="plain", period="2025").offer("a").refused == wire.NO_SUCH_COLUMN
    set_policy(home, tasks=["poi"])
    assert plan(hub).offer("a").refused == wire.NOT_ON_OFFER and offered() == [("poi", "poi")]
    set_policy(home, tasks=None, query_datasets=["plain"])
    assert plan(hub).offer("a").refused == wire.NOT_OPEN_TO_QUERIES and not home.ledger.accounts()
    assert plan(hub, dataset="plain").offer("a").HasField("accepted")


def test_users_who_are_forgotten_or_cannot_pay_and_rows_outside_the_period_add_nothing(hub, monkeypatch):
    home, counted, release = hub.homes["a"], [], participation.make_release

    def noting(request, population, masks):
        summed = population.clipped_sum(request.step, request.model.state, request.query)
        counted.append(round(summed[0] * 14 * 1.0225**0.5))
        return release(request, population, masks)

    def rows_counted(number, **choices):
        plan(hub, number, **choices).form()
        assert all(hub.step("a", index).HasField("release") for index in range(20))
        for name in "abc":
            hub.end(name)
        return counted[-1]

    monkeypatch.setattr(participation, "make_release", noting)
    visits = pd.read_csv(file := hub.data / "silos/a.csv")
    visits.assign(timestamp=visits.timestamp.str.replace("2025-01-0", "2024-12-0")).to_csv(file, index=False)
    in_january = visits[visits.timestamp >= "2025-01-10"]
    assert rows_counted(1) == 6 * 14
    home.forgotten.add(home.registry.now().dataset("poi"), ["a-user-0"])
    assert rows_counted(2, period="2025-01") == (in_january.user_id != "a-user-0").sum() > 0
    set_policy(home, epsilon_total=6)
    pd.concat([visits, visits[:3].assign(user_id="newcomer")]).to_csv(file, index=False)
    assert rows_counted(3) == 3


def test_answers_are_kept_apart_from_the_model_and_forget_with_the_silo(hub):
    home, model = hub.homes["a"], hub.hash
    hub.hand_over("a")
    for number in 2, 3:
        plan(hub, number)
        assert all(hub.hand_over("a").HasField("accepted") for _ in range(2))
    assert list(answers.stored(home)) == [2, 3] and stored_job(home, "poi") == model
    assert len(home.ledger.receipts("poi")) == 3

    def own():
        return answers.with_own_figures(home, 2, "a").models["a"].estimates.columns()["own"].tolist()

    assert own() == [6 * 14]
    home.forgotten.add(home.registry.now().dataset("poi"), ["a-user-0"])
    assert own() == [5 * 14]
    with pytest.raises(InputError, match="choose from 2, 3"):
        answers.with_own_figures(home, 1, "a")
