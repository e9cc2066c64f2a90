import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.asof_features import AsOfFeatures
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Calendar
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR
from fedkg.tasks.sales.common.series import Column, FeatureSchema
from fedkg.tasks.sales.common.tcn import TCN, huber_loss
from fedkg.tasks.sales.common.windows import build_windows

COLUMNS = (
    Column(name="price", kind="number", ahead=True),
    Column(name="event", kind="text", ahead=True, buckets=2),
    Column(name="customers", kind="number", ahead=False),
    Column(name="weather", kind="text", ahead=False, buckets=2),
)
INPUTS = ("past", "summary", "future", "baseline", "scale")
quickly = settings(max_examples=40, deadline=None, derandomize=True, database=None)
frequencies = st.sampled_from(list(TIME_GRIDS))


def messy(rng, schema, count, size=100.0):
    """Rows with gaps, blanks, zeros and returns."""
    periods = 600 + np.cumsum(rng.choice([1, 2], count, p=[0.95, 0.05]))
    days = schema.grid.first_day(periods).astype(np.int32)

    def numbers(scale):
        return (
            scale
            * rng.lognormal(size=count)
            * rng.choice([1, 0, -1, np.nan], count, p=[0.7, 0.2, 0.05, 0.05])
        )

    def texts():
        return rng.choice(np.array(["", "a", "b"], object), count)

    return (
        days,
        numbers(size),
        {"price": numbers(size), "event": texts(), "customers": numbers(size), "weather": texts()},
    )


def schema_of(frequency):
    return FeatureSchema(frequency=frequency, horizon=5, columns=COLUMNS, version=2)


def windows_of(panel, schema, origins, leads):
    return build_windows(AsOfFeatures(schema.encode(panel), schema, NO_PRIOR, origins, leads))


@quickly
@given(frequencies, st.integers(0, 1000), st.floats(0, 1))
def test_no_past_only_value_informs_its_own_period_or_earlier_ones(frequency, seed, place):
    schema, rng = schema_of(frequency), np.random.default_rng(seed)
    count = 800 if frequency == "daily" else min(60, 5 * schema.grid.year)
    days, sales, cells = messy(rng, schema, count)
    _, other_sales, other_cells = messy(rng, schema, count, size=1e4)
    later = np.arange(count) >= (row := int(place * (count - 1)))
    changed = cells | {
        name: np.where(later, other_cells[name], cells[name]) for name in ("customers", "weather")
    }
    one, other = (
        Panel.of_series(schema.grid, days, sales, cells),
        Panel.of_series(schema.grid, days, np.where(later, other_sales, sales), changed),
    )
    origin = int(schema.grid.period(days)[row]) - one.calendar.start
    # Enough origins that neighbours share a fit, and some after the change.
    origins = np.arange(max(origin - 20, 0), min(origin + 10, one.sales.shape[1]))
    before, after = (windows_of(series, schema, origins, 5) for series in (one, other))
    for name in INPUTS:
        kept = origins <= origin
        np.testing.assert_allclose(before[name][kept], after[name][kept], rtol=1e-4, atol=1e-4, err_msg=name)
    assert not np.allclose(before["past"][-1], after["past"][-1])


@quickly
@given(
    frequencies, st.integers(0, 1000), st.integers(1, 40), st.sampled_from([0, 1e-300, 1e-6, 1, 1e12, 1e300])
)
def test_windows_are_finite_whatever_the_rows(frequency, seed, count, size):
    schema = schema_of(frequency)
    series = Panel.of_series(schema.grid, *messy(np.random.default_rng(seed), schema, count, size))
    windows = windows_of(series, schema, np.arange(series.sales.shape[1]), 5)
    assert all(np.isfinite(values).all() for values in windows.values())
    assert (windows["baseline"] >= 0).all()


def test_a_window_does_not_depend_on_the_unit_of_sales():
    schema = schema_of("daily")
    days, sales, cells = messy(np.random.default_rng(0), schema, 100)
    small, large = (
        windows_of(Panel.of_series(schema.grid, days, sales * k, cells), schema, np.array([90]), 5)
        for k in (1, 1e6)
    )
    for name in ("past", "summary", "future", "baseline", "target"):
        np.testing.assert_allclose(small[name], large[name], atol=1e-4)
    assert large["scale"] == pytest.approx(1e6 * small["scale"], rel=1e-4)


@pytest.fixture
def trained():
    """Windows, and a network with random weights throughout."""
    schema, generator = schema_of("daily"), torch.Generator().manual_seed(0)
    series = Panel.of_series(schema.grid, *messy(np.random.default_rng(0), schema, 100))
    windows = windows_of(series, schema, np.array([50, 90]), 5)
    module = TCN(network.layer_shapes(windows, channels=4, hidden=8, outputs=2), seed=0).requires_grad_(False)
    for weight in module.parameters():
        weight.normal_(generator=generator)
    return windows, module, {name: torch.from_numpy(values) for name, values in windows.items()}


def test_numpy_and_torch_give_the_same_bounded_factors(trained):
    windows, module, tensors = trained
    weights = {name: weight.numpy() for name, weight in module.state_dict().items()}
    np.testing.assert_allclose(network.forward_numpy(weights, windows), module(tensors), rtol=1e-4)
    extreme = network.forward_numpy({name: 100 * weight for name, weight in weights.items()}, windows)
    assert (extreme.min(), extreme.max()) == pytest.approx((1 / network.MAX_FACTOR, network.MAX_FACTOR))


def test_the_encoder_is_the_last_position_of_a_causal_dilated_convolution(trained):
    _, module, tensors = trained
    state = module.entry(tensors["past"]).transpose(1, 2)
    for level in range(5):
        layer, padded = getattr(module, f"level{level}"), functional.pad(state, (2**level, 0))
        kernel = torch.stack(layer.weight.chunk(2, dim=1), dim=2)
        convolved = functional.conv1d(padded, kernel, layer.bias, dilation=2**level)
        state = (padded[..., : -(2**level)] + state + convolved.tanh()) / 2
    given_to_decoder = []
    module.context.register_forward_pre_hook(lambda _, inputs: given_to_decoder.append(inputs[0]))
    module(tensors)
    torch.testing.assert_close(given_to_decoder[0][:, 0, :4], state[..., -1])


def test_the_loss_is_lipschitz():
    errors = torch.linspace(-3, 3, 2001, dtype=torch.float64)
    slopes = np.diff(huber_loss(errors, torch.zeros_like(errors))) / np.diff(errors)
    assert np.abs(slopes).max() == pytest.approx(1)
    assert huber_loss(torch.ones(1), torch.ones(1)) == 0


@pytest.mark.parametrize(
    ("date", "rule", "a_year_before"),
    [
        ("2024-12-25", 0, "2023-12-25"),
        ("2024-11-28", 1, "2023-11-23"),  # the fourth Thursday
        ("2024-05-27", 2, "2023-05-29"),  # the last Monday
        ("2024-03-31", 3, "2023-04-09"),  # Easter
    ],
)
def test_holidays_are_matched_to_the_same_holiday_in_earlier_years(date, rule, a_year_before):
    dates = Calendar(TIME_GRIDS["daily"], 19_000, 1500)
    [place] = np.flatnonzero(dates.days == np.datetime64(date))
    assert str(dates.days[dates.yearly_lags[place, rule, 0]]) == a_year_before


@pytest.mark.parametrize("first_day", ["0001-01-01", "9999-12-25"])
def test_the_calendar_covers_the_first_and_last_dates_that_can_be_read(first_day):
    dates = Calendar(TIME_GRIDS["daily"], np.datetime64(first_day).astype(int), 10)
    assert (dates.yearly_lags < 0).all()
    assert not dates.features["easter"].any()
