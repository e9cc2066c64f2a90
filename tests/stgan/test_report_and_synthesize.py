from dataclasses import replace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from fedkg.errors import InputError
from fedkg.reports.drawing import draw
from fedkg.task.context import Context
from fedkg.task.model import Fit
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.data.tables import read
from fedkg.tasks.poi.personal import evaluation
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.model import PlaceModel
from fedkg.tasks.poi.personal.ranker import PersonalRanker
from fedkg.tasks.poi.personal.synthesis import generator_state
from fedkg.tasks.poi.report.sections import released_sections, silo_sections
from fedkg.tasks.poi.shared.stages import initial_state
from fedkg_cli.synthesize import synthesize


@pytest.fixture(scope="module")
def context(town):
    return Context(settings=PlaceSettings(), public=town, seed=0)


@pytest.fixture(scope="module")
def model_of(context):
    def untrained(table, ranks=(1, 3, np.inf), new=(False, False, True)):
        return PlaceModel(
            FeatureStore.of(table, context.public, None, 0),
            PersonalRanker(),
            generator_state(initial_state(context, None)),
            {"personal": evaluation.score(ranks, new)},
        )

    return untrained


def drawn(sections):
    for section in sections:
        assert not any("nan" in path.data for chart in section.charts for path in draw(chart).paths)
        assert all(len(row) == len(section.columns) for row in section.rows)
    return {section.title: section for section in sections}


def run_synthesize(model, folder, *arguments):
    fit = Fit(model=model, metric="Acc@1", scores={})
    fit.carded(task="poi", method="alone", guarantee=None).save(folder)
    app = typer.Typer()
    app.command()(synthesize)
    return CliRunner().invoke(app, [str(folder), *arguments])


def test_the_silo_sections_show_revisits_and_new_places_apart(context, model_of, regulars):
    empty = regulars.select(np.zeros(len(regulars), bool))
    silos = {"west": (regulars, model_of(regulars)), "empty": (empty, model_of(empty, [], []))}
    sections = drawn(silo_sections(context, silos))
    assert list(sections) == [
        "Where each silo's users are",
        "Revisits and new places",
        "Real beside synthetic",
        "Sample recommendations",
    ]
    assert sections["Revisits and new places"].rows == [
        ["west", 2, 0.5, 1.0, 1, 0.0, 0.0],
        ["empty", 0, "-", "-", 0, "-", "-"],
    ]
    assert len(sections["Where each silo's users are"].charts[0].marks[1].x) == len(regulars.users)
    assert [row[:2] for row in sections["Sample recommendations"].rows] == [
        ["west", rank] for rank in range(1, 6)
    ]


def test_a_model_without_a_generator_has_no_synthetic_section(context, model_of, regulars):
    silos = {"west": (regulars, replace(model_of(regulars), generator={}))}
    assert "Real beside synthetic" not in [section.title for section in silo_sections(context, silos)]


@pytest.mark.parametrize("stgan", [True, False])
def test_the_released_section_draws_a_job_that_has_not_begun(context, stgan):
    context = replace(context, settings=PlaceSettings(stgan=stgan))
    (section,) = drawn(released_sections(context, initial_state(context, None))).values()
    assert len(section.charts) == 1 + stgan


def test_synthesize_prints_readable_check_ins_that_owe_nothing_to_the_silo(
    model_of, regulars, regulars_of, town, tmp_path
):
    west, east, reseeded = (
        run_synthesize(model_of(table), tmp_path / "model", "--users", "4", "--seed", seed).stdout
        for table, seed in [(regulars, "1"), (regulars_of(town, 5, west=False), "1"), (regulars, "2")]
    )
    assert west == east != reseeded
    (tmp_path / "synthetic.csv").write_text(west)
    table = read(tmp_path / "synthetic.csv")
    assert len(table.users) == 4 and (town.find(table.place_ids) >= 0).all()


def test_synthesize_keeps_to_the_dates(model_of, regulars, tmp_path):
    dates = "--start", "2030-02-01", "--end", "2030-02-28"
    rows = run_synthesize(model_of(regulars), tmp_path / "model", "--users", "5", *dates).stdout.splitlines()
    assert {row.split(",")[2][:7] for row in rows[1:]} == {"2030-02"}


def test_synthesize_warns_of_a_generator_trained_without_privacy(model_of, regulars, tmp_path):
    assert "no privacy" in run_synthesize(model_of(regulars), tmp_path / "model", "--users", "1").stderr


def test_synthesize_says_when_there_is_no_generator(model_of, regulars, tmp_path):
    result = run_synthesize(replace(model_of(regulars), generator={}), tmp_path / "model", "--users", "4")
    assert isinstance(result.exception, InputError) and "no shared generator" in str(result.exception)
    assert not result.stdout
