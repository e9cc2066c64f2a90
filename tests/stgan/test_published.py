import copy

import numpy as np
import pytest
import torch

import fedkg
from fedkg.errors import InputError
from fedkg.task.base import Experiment
from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.tasks.poi.baselines import procedure, ranker, training
from fedkg.tasks.poi.baselines.sasrec import WINDOW, SasRec
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter


@pytest.fixture(scope="module")
def tables(town, regulars_of):
    return {
        side: regulars_of(town, 40, west=side == "west", seed=len(side) + (side == "west"))
        for side in ("west", "east")
    }


@pytest.fixture(scope="module", params=["published", "fedavg"])
def fits(request, town, tables):
    task, context = get_task("poi"), Context(settings=PlaceSettings(rounds=1), public=town, seed=0)
    return task.baselines()[request.param](Experiment(task, context, tables, train_shared=None))


@pytest.mark.parametrize("length", [1, 2, WINDOW + 1, WINDOW + 2, 3 * WINDOW])
def test_an_epoch_has_every_move_once_and_no_visited_negative(town, length):
    places = np.arange(2 * length)
    table = CheckIns.from_rows(
        ["a", "b"] * length, town.ids[places], places, town.latitude[places], town.longitude[places]
    )
    moves = []
    for batch in training.Sequences([table], town).batches(np.random.default_rng(0)):
        real = batch.positives > 0
        moves += zip(batch.tokens[real].tolist(), batch.positives[real].tolist(), strict=True)
        visited = (batch.negatives <= 2 * length) & (batch.negatives % 2 == batch.tokens[:, :1] % 2)
        assert torch.equal(batch.unvisited, ~visited)
    assert sorted(moves) == [(token, token + 2) for token in range(1, 2 * length - 1)]


def test_the_loss_is_the_patent_s_binary_cross_entropy():
    logits = torch.tensor([[[2.0, -1.0, 0.5, 9.0], [7.0, 7.0, 7.0, 7.0]]])
    batch = training.Batch(None, torch.tensor([[5, 0]]), None, torch.tensor([[True, True, False]]))
    expected = -torch.sigmoid(logits[0, 0, 0]).log() - (1 - torch.sigmoid(logits[0, 0, 1:3])).log().mean()
    torch.testing.assert_close(training.binary_cross_entropy(logits, batch), expected)


def test_the_kl_term_draws_a_student_towards_its_teacher(town, tables):
    sequences, student, teacher = (
        training.Sequences([tables["west"]], town),
        SasRec(len(town), 0),
        SasRec(len(town), 1),
    )
    kept = copy.deepcopy(teacher.state_dict())
    first, last = (
        training.train_epochs(
            student,
            sequences,
            np.random.default_rng(0),
            rate=rate,
            epochs=epochs,
            teacher=teacher,
            distillation=1.0,
        )
        for rate, epochs in [(0.0, 1), (procedure.RATE, 8)]
    )
    assert last < 0.7 * first
    assert all(torch.equal(kept[name], tensor) for name, tensor in teacher.state_dict().items())


def test_averages_weigh_silos_by_their_check_ins(regulars, town, monkeypatch):
    values = iter([0.0, 1.0])

    def fill(model, *_, **__):
        torch.nn.init.constant_(model.attention.weight, next(values))

    monkeypatch.setattr(procedure, "train_epochs", fill)
    tables = [regulars.select(np.arange(len(regulars)) < rows) for rows in (10, 30)]
    assert (procedure.fedavg(tables, town, 1, 0).shared.attention.weight == 0.75).all()


def test_both_methods_learn_the_users_places(fits):
    for fit in fits.values():
        assert list(fit.scores) == ["most visited", "shared", "personal"]
        assert fit.model.validation["personal"]["all"].acc10 > 0.8
        # Half of what guessing costs. Negatives are unvisited, so the loss says little of Acc@1.
        assert fit.metrics["loss"] < np.log(2)


def test_only_the_published_method_personalises_and_has_a_generator(fits):
    west, east = fits.values()
    distilled = "pkd_loss" in west.metrics
    assert ("gkd_loss" in west.metrics) == bool(west.model.generator) == distilled
    assert (west.model.ranker.network is not east.model.ranker.network) == distilled


def test_answers_survive_saving_and_ignore_later_check_ins(fits, tables, tmp_path):
    model, table = fits["west"].model, tables["west"]
    fits["west"].carded(task="poi", method="fedavg", guarantee=None).save(tmp_path)
    user, times, offsets = table.users[0], table.time[[6, 20]], table.utc_offset[:2]
    answers = model.suggest(table, user, times, offsets, 10)
    assert fedkg.load(tmp_path).suggest(table, user, times, offsets, 10) == answers
    (blind,) = model.suggest(table.select(np.arange(len(table)) < 6), user, times[:1], offsets[:1], 10)
    assert [(place.poi_id, place.new) for place in blind] == [
        (place.poi_id, place.new) for place in answers[0]
    ]
    assert len({place.poi_id for place in blind}) == 10

    (tmp_path / ranker.FILE).write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        fedkg.load(tmp_path)


def test_a_filter_narrows_the_answers(fits, tables, town):
    table = tables["west"]
    (found,) = fits["west"].model.suggest(
        table,
        table.users[0],
        table.time[[9]],
        table.utc_offset[:1],
        5,
        CandidateFilter(categories=(2,)),
    )
    assert town.category[town.find([place.poi_id for place in found])].tolist() == [2] * 5
