"""The gain from joining: its interval, what each task holds out, and where a silo shows it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fedkg
from fedkg.task.gain import over_silos
from fedkg.task.jackknife import gain_in, measure_gain
from fedkg.task.registry import get_task
from fedkg.task.tabular.common.additive import WEIGHTS
from fedkg.task.tabular.data.declared import shared_rows, targets
from fedkg.task.tabular.personal.metrics import auc
from fedkg.task.trial import Joined, Outcomes, Trial
from fedkg_silo import personal
from fedkg_silo.gains import gain_metrics, measured
from lone_silo import Operator, after_a_job


def gain_of(joined, alone, unit, slices=(), **changes):
    whole = Outcomes(name="all", unit=unit, truth=unit, joined=joined, alone=alone)
    parts = [whole, *(whole.where(name, chosen) for name, chosen in slices)]
    fields = {"metric": "M", "meaning": "the mean", "higher_is_better": True, "explanation": ""} | changes
    return gain_in(Trial(score=lambda _, values: values.mean(), parts=parts, **fields))


def test_for_a_mean_the_interval_is_the_paired_t_interval_over_units():
    joined, alone = np.random.default_rng(0).normal(size=(2, 20))
    expected = stats.ttest_rel(joined, alone).confidence_interval()
    for copies in 1, 7:
        [part] = gain_of(*(each.repeat(copies) for each in (joined, alone, np.arange(20)))).parts
        assert part.interval == pytest.approx(expected) and (part.units, part.rows) == (20, 20 * copies)


def test_equal_models_show_a_gain_anywhere_in_under_one_trial_in_twenty():
    rng, unit = np.random.default_rng(0), np.arange(12).repeat(5)
    slices = [(str(at), np.arange(60) % 5 == at) for at in range(4)]
    trials = (rng.normal(size=(2, 12)).repeat(5, 1) + rng.normal(size=(2, 60)) for _ in range(400))
    assert np.mean([gain_of(*each, unit, slices).shows_a_gain for each in trials]) < 0.05


def test_the_sentence_follows_the_interval_and_the_way_that_the_metric_runs():
    rng, unit = np.random.default_rng(0), np.arange(400)
    alone = rng.normal(size=400)
    higher = alone + rng.normal(0.5, 0.1, 400)
    assert gain_of(higher, alone, unit).sentence.startswith(
        "Joining helped: the mean (M, higher is better) is"
    )
    assert gain_of(higher, alone, unit, higher_is_better=False).sentence.startswith("Joining did harm")
    mixed = alone + np.where(unit < 200, 0.5, -0.5) + rng.normal(0, 0.1, 400)
    sentence = gain_of(mixed, alone, unit, [("newcomers", unit < 200)]).sentence
    assert sentence.startswith("No measurable gain overall") and "for newcomers it is better" in sentence
    assert "too little data" in gain_of(higher, alone, unit % 2).sentence


def test_a_difference_within_the_noise_between_fits_is_no_gain():
    alone, unit = np.random.default_rng(0).uniform(1, 2, 500), np.arange(500)
    assert gain_of(1.005 * alone, alone, unit).shows_a_gain
    assert not gain_of(1.005 * alone, alone, unit, fit_noise=0.005).shows_a_gain


def test_a_few_hits_that_all_agree_claim_no_certainty():
    hits = np.ones(30)
    assert gain_of(hits, hits, np.arange(30), is_share=True).parts[0].margin > 1 / 30


def test_two_equal_silos_together_have_the_same_gain_and_a_narrower_interval():
    gain = gain_of(*np.random.default_rng(0).normal(size=(2, 30)), np.arange(30))
    [one], [both] = gain.parts, over_silos([gain, gain.model_copy(update={"parts": ()}), gain]).parts
    assert (both.gain, both.margin, both.rows) == pytest.approx((one.gain, one.margin / 2**0.5, 60))


def test_a_silo_gains_from_a_good_shared_model_and_not_from_noise():
    task, rng = get_task("tabular"), np.random.default_rng(0)
    shared = [{"name": "kind", "kind": "text", "values": [f"k{n}" for n in range(200)]}]
    kind, effects = rng.integers(200, size=(3, 3000)), rng.normal(0, 2, 200)
    frames = {
        name: pd.DataFrame(
            {"kind": [f"k{n}" for n in own], "label": (rng.logistic(size=len(own)) < effects[own]) * 1}
        )
        for name, own in {"large": kind[:2].ravel(), "small": kind[2, :400]}.items()
    }
    run = fedkg.simulate("tabular", frames, settings={"shared": shared}, epsilon=16, gain=True)
    assert run.gains["small"].sentence.startswith("Joining helped")
    noise = torch.randn(run.state[WEIGHTS].shape, generator=torch.Generator().manual_seed(0))
    table, state = run.tables["small"], {**run.state, WEIGHTS: noise}
    model = task.fit(table, run.context, state, None).model
    assert not measure_gain(task, table, Joined(run.context, state, model, took_part=False)).shows_a_gain


def test_a_silo_measures_once_for_each_job_or_on_request_and_shows_it(tmp_path):
    hub = after_a_job(tmp_path, users=40)
    personal.catch_up(hub.home, "poi")
    personal.refresh(hub.home, None)
    [(_, job, gain)] = measured(hub.versions.dataset)
    assert job == 1 and gain.parts[0].rows == 30
    [metric] = gain_metrics([hub.versions.dataset])
    values = {
        each.labels["bound"]: each.value for each in metric.samples if each.labels["rows"] == "all check-ins"
    }
    assert (values["low"], values["high"]) == gain.parts[0].interval and values["estimate"] == gain.parts[
        0
    ].gain
    with Operator(tmp_path) as operator:
        assert gain.sentence in operator.command("models")[1]
        assert "95% interval" in operator.command("refresh", "--gain")[1]
        listed = json.loads(operator.command("models", "--gain", "--json")[1])
    assert [each["job"] for each in listed] == [1, 1] and listed[0]["conclusion"] == gain.sentence


def test_a_failed_measurement_costs_the_silo_no_model(tmp_path, monkeypatch):
    hub = after_a_job(tmp_path)
    monkeypatch.setattr(type(get_task("poi")), "trial", lambda *_: 1 / 0)
    assert personal.catch_up(hub.home, "poi") == 1
    assert not measured(hub.versions.dataset) and not personal.is_behind(hub.home, "poi")


def test_without_its_own_influence_a_row_scores_like_one_that_the_shared_model_never_saw():
    task, rng = get_task("tabular"), np.random.default_rng(0)
    effects, values = rng.normal(0, 1, 400), [f"k{n}" for n in range(400)]

    def rows(count):
        kind = rng.integers(400, size=count)
        return pd.DataFrame(
            {"kind": np.array(values)[kind], "label": (rng.logistic(size=count) < effects[kind]) * 1}
        )

    settings = {"shared": [{"name": "kind", "kind": "text", "values": values}]}
    run = fedkg.simulate("tabular", {"a": rows(6000), "b": rows(100)}, settings=settings, epsilon=20)
    declaration = task.declaration(run.context.settings)
    shared = task.shared_model(declaration)

    def auc_of(table, corrected):
        inputs = shared_rows(table, declaration) | {"target": targets(table, declaration)}
        scores = shared.scores(run.state, 0, inputs)
        scores -= corrected * shared.own_influence(run.state, inputs, table.unit.codes)
        return auc(scores[:, 0], inputs["target"] == 1)

    fresh = auc_of(task.read(rows(30_000)), corrected=False)
    assert auc_of(run.tables["a"], corrected=False) > fresh + 0.04
    assert auc_of(run.tables["a"], corrected=True) == pytest.approx(fresh, abs=0.035)
