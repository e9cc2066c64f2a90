import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedkg.errors import InputError
from fedkg.tables.write import write_csv
from fedkg.tasks.poi.common.state_keys import POPULARITY
from fedkg.tasks.poi.data import tables
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import synthesis
from fedkg.tasks.poi.report import fidelity
from fedkg.tasks.poi.stgan import homes, rollout, training
from fedkg.tasks.poi.stgan.spatial_index import NeighbourSampler, hilbert_index, spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import Trajectories


def test_the_curve_visits_every_cell_once_by_single_steps():
    x, y = np.divmod(np.arange(256), 16)
    index = hilbert_index(x, y, 4)
    order = np.argsort(index)
    assert sorted(index) == list(range(256))
    assert (np.abs(np.diff(x[order])) + np.abs(np.diff(y[order])) == 1).all()


def test_neighbours_keep_to_the_category_and_favour_the_popular(town):
    popularity = np.where(np.arange(len(town)) % 2, 9.0, 1.0)
    near, rng = NeighbourSampler(spatial_index_of(town), popularity), np.random.default_rng(0)
    places = np.arange(len(town))
    assert (town.category[near.around(places, town.category, 20, rng)] == town.category[:, None]).all()
    assert (near.around(places, None, 20, rng) % 2).mean() == pytest.approx(0.9, abs=0.03)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    size=st.sampled_from([1, 2, 7, 300]),
    degrees=st.sampled_from([0.0, 0.01, 120.0]),
    categories=st.sampled_from([0, 1, 40]),
    users=st.integers(0, 5),
    scale=st.sampled_from([0.0, 30.0]),
)
def test_any_catalogue_and_any_weights_give_valid_histories(
    catalog_of, size, degrees, categories, users, scale
):
    catalog, rng = (
        catalog_of(size, degrees=degrees, categories=categories),
        torch.Generator().manual_seed(0),
    )
    first = synthesis.generator_state(training.untrained_state())
    state = {name: t + scale * torch.randn(t.shape, generator=rng) for name, t in first.items()}
    table = synthesis.sample(state, catalog, users, seed=1, max_length=12)
    assert len(table.users) == users
    assert (table.match(catalog) >= 0).all()
    assert (np.diff(table.time)[np.diff(table.user) == 0] > 0).all()


def test_the_seed_alone_decides_the_sample(town):
    one, again, other = (
        synthesis.sample(training.untrained_state(), town, 5, seed, 20) for seed in (3, 3, 4)
    )
    assert one.time.tolist() == again.time.tolist() != other.time.tolist()
    assert one.place.tolist() == again.place.tolist()


def test_the_reader_reads_a_sample_back(town, tmp_path):
    table = synthesis.sample(training.untrained_state(), town, 12, seed=0, max_length=20)
    write_csv(table.columns(), tmp_path / "synthetic.csv")
    read = tables.read(tmp_path / "synthetic.csv")
    for name, column in table.columns().items():
        assert read.columns()[name].tolist() == column.tolist()


def test_synthetic_units_are_the_table_s_and_read_like_real_ones(town, units_of):
    """Training and sampling must compute the same features, or the generator would be asked the unknown."""
    state = training.untrained_state()
    units = rollout.sample_units(state, town, 6, seed=2)
    for unit, expected in zip(units, units_of(synthesis.sample(state, town, 6, seed=2)), strict=True):
        assert unit.id == expected.id
        for name, column in expected.rows.items():
            np.testing.assert_array_equal(unit.rows[name], column, strict=True)
    sampled, read = (
        rollout.sample_trajectories(state, town, 6, np.random.default_rng(2)),
        Trajectories.of_units(units, town),
    )
    np.testing.assert_array_equal(sampled.visits, read.visits)
    np.testing.assert_allclose(sampled.context(sampled.moves()), read.context(read.moves()), atol=1e-4)


def test_histories_start_in_the_released_cells_at_the_released_lengths(town):
    state = training.untrained_state()
    state[homes.CELL_SHARES] = torch.eye(len(state[homes.CELL_SHARES]))[17]
    state[homes.LENGTH_SHARES] = torch.eye(len(state[homes.LENGTH_SHARES]))[2]
    units = rollout.sample_units(state, town, 40, seed=0)
    assert {spatial_index_of(town).cell[unit.rows["place"][0]] for unit in units} == {17}
    assert {len(unit.rows["place"]) for unit in units} == {4, 5, 6, 7}


@pytest.mark.parametrize(
    "damage",
    [
        {POPULARITY: torch.ones(3)},
        {homes.CELL_SHARES: torch.full([128], torch.nan)},
        {"generator.x": torch.ones(1)},
    ],
)
def test_a_damaged_generator_is_refused(town, damage):
    whole = synthesis.generator_state(training.untrained_state())
    synthesis.check_generator(whole, town, "model")
    with pytest.raises(InputError, match="damaged"):
        synthesis.check_generator(whole | damage, town, "model")


@pytest.mark.parametrize(
    ("one", "other", "bits"),
    [([1, 3], [2, 6], 0), ([1, 0], [0, 5], 1), ([1, 1, 0], [0, 1, 1], 0.5), ([0, 0], [1, 2], 1)],
)
def test_jensen_shannon_of_known_histograms(one, other, bits):
    assert fidelity.jensen_shannon(np.array(one), np.array(other)) == pytest.approx(bits)


def test_the_distributions_of_a_known_history(town, units_of):
    # There and back along 0.1 degrees of the equator, far from the catalogue: 11.1 km each way.
    table = CheckIns.from_rows("uuuu", "abab", np.arange(4) * 7200, np.zeros(4), [50, 50.1, 50, 50.1])
    found = fidelity.distributions(units_of(table), town)
    for name, value, count in [
        ("distance", 11.1, 3),
        ("time gap", 2, 3),
        ("radius of gyration", 5.56, 1),
        ("revisit rate", 2 / 3, 1),
    ]:
        assert found[name][np.searchsorted(fidelity.EDGES[name], value) - 1] == found[name].sum() == count
    assert not found["popularity"].any()
