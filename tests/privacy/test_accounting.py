import math
from itertools import combinations

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st

from federations import write_town
from fedkg.engine.plan import MAX_SHARE, lay_out
from fedkg.engine.planning import plan_job
from fedkg.errors import RefusedError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.privacy.params import choose_params
from fedkg.privacy.release import make_release
from fedkg.simulation import form_cohort
from fedkg.task.registry import get_task
from fedkg_crypto.noise import LARGEST_DEVIATE
from fedkg_crypto.secure_sum import CHECK_WORDS
from populations import Bins, population_of

pytestmark = pytest.mark.promises


@pytest.mark.parametrize("epsilon", [0.01, 0.5, 1, 4, 8, 100])
@pytest.mark.parametrize("delta", [1e-12, 1e-6, 1e-3])
def test_epsilon_agrees_with_dp_accounting(epsilon, delta):
    cost = cost_of(epsilon, delta)
    assert epsilon_of(cost, delta) == pytest.approx(epsilon, rel=1e-6)
    assert dp_accounting.get_epsilon_gaussian(cost**-0.5, delta) == pytest.approx(epsilon, rel=1e-5)


@pytest.mark.parametrize("cost", [1e-6, 0.7, 500, 700, 3000, 1e6])
def test_epsilon_is_right_far_into_the_tails(cost):
    assert epsilon_of(cost, 1e-9) == pytest.approx(
        dp_accounting.get_epsilon_gaussian(cost**-0.5, 1e-9), rel=1e-7
    )


def test_nothing_spent_is_epsilon_zero():
    assert epsilon_of(0, 1e-6) == epsilon_of(1e-14, 1e-6) == 0


def job_for(folder, silos, **choices):
    write_town(folder, ["a"])
    table = get_task("poi").read(folder / "silos/a.csv")
    return plan_job(get_task("poi"), [table] * silos, folder / "catalog.csv", settings={}, **choices)


def test_a_whole_job_composes_to_its_epsilon_in_dp_accounting(tmp_path):
    job, accountant = job_for(tmp_path, 5), PLDAccountant(value_discretization_interval=1e-3)
    for request in job.first_requests(job.start(), 5):
        count = request.step.stage.rounds * request.step.stage.steps
        accountant.compose(dp_accounting.GaussianDpEvent(request.params.noise_multiplier), count)
    assert accountant.get_epsilon(1e-6) == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize(("members", "colluders"), [(2, 1), (3, 1), (5, 1), (6, 2)])
def test_the_shares_of_those_who_do_not_collude_have_the_variance_charged_for(tmp_path, members, colluders):
    job = job_for(tmp_path, members, colluders=colluders)
    snapshot, nobody = job.start().for_silos, population_of(job.context, [])
    request = max(job.first_requests(snapshot, members), key=lambda each: each.params.size)
    step, params = request.step, request.params
    with pytest.raises(RefusedError, match="another cohort"):
        make_release(request, nobody, form_cohort(members + 1)[0])
    shares = []
    for masks in form_cohort(members):
        mask = np.zeros(params.size + CHECK_WORDS, f"<u{params.bits // 8}")
        masks.apply(mask, params.request(snapshot.digest))
        releases = (make_release(request, nobody, masks) for _ in range(100_000 // params.size + 1))
        unmasked = [(np.frombuffer(release, mask.dtype) - mask)[: params.size] for release in releases]
        shares.append(np.concatenate(unmasked).view(f"<i{params.bits // 8}") * params.grid)
    assert params.cost == pytest.approx(job.spec.cost * step.share)
    for honest in combinations(shares, members - colluders):
        assert np.var(sum(honest)) == pytest.approx(params.clip**2 / params.cost, rel=0.03)
    assert np.std(sum(shares)) == pytest.approx(params.total_deviation, rel=0.02)


@given(
    size=st.integers(1, 10**7),
    members=st.integers(2, 200),
    cost=st.floats(1e-6, 50),
    max_units=st.sampled_from([1, 5_000, 10**8, 10**10]),
    clip=st.floats(1e-3, 1e3),
)
def test_settled_terms_keep_every_bound(size, members, cost, max_units, clip):
    params = choose_params(
        step=0, group=0, size=size, members=members, colluders=1, clip=clip, cost=cost, max_units=max_units
    )
    span = clip / params.grid
    assert span < params.sensitivity < span * (1 + 1e-6)
    assert 2**4 <= params.share_deviation <= 2**12 * (1 + 1e-6)
    assert max_units * span + members * (LARGEST_DEVIATE * params.share_deviation + 1) < 2 ** (
        params.bits - 1
    )


def test_words_are_narrow_where_the_bound_on_units_leaves_headroom():
    common = {"step": 0, "group": 0, "size": 10**7, "members": 10, "colluders": 3, "clip": 1, "cost": 0.007}
    assert choose_params(max_units=10**8, **common).bits == 32
    assert choose_params(max_units=10**10, **common).bits == 64
    assert choose_params(max_units=10**8, **common | {"cost": 1.0}).bits == 64
    with pytest.raises(RefusedError, match="no grid"):
        choose_params(max_units=10**10, **common | {"cost": 1e17})
    with pytest.raises(RefusedError, match="colluding"):
        choose_params(max_units=5_000, **common | {"members": 3})


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9), st.floats(0.01, 5)), min_size=1, max_size=4),
    st.integers(1, 12),
)
def test_no_plan_overspends_a_group_or_a_step(stages, groups):
    steps = lay_out([Bins(name="s", rounds=r, steps=s, weight=w) for r, s, w in stages], groups)
    assert max(step.share for step in steps) <= MAX_SHARE
    assert all(math.fsum(s.share for s in steps if s.group == g) <= 1 + 1e-12 for g in range(groups))
