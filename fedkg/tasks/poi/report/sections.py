"""The next-place sections of a job's report."""

from collections.abc import Mapping
from itertools import islice

import numpy as np

from fedkg.reports.section import Section
from fedkg.task.context import Context
from fedkg.task.stage import State
from fedkg.task.units import Unit
from fedkg.tasks.poi.common.state_keys import POPULARITY
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.data.tables import units
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.model import PlaceModel
from fedkg.tasks.poi.personal.synthesis import generator_state
from fedkg.tasks.poi.report import fidelity, figures
from fedkg.tasks.poi.stgan.rollout import sample_units

Silos = Mapping[str, tuple[CheckIns, PlaceModel]]

_USERS_COMPARED = 250
_PLACES_SHOWN = 5
_PATHS_SHOWN = 6
_MEASURES = "", ": Acc@1", ": Acc@10"
SCORES = (
    "Acc@1 is how often the place visited next was the first one offered, out of all places, so higher is "
    "better. “Most visited” offers the user's most frequent place. These check-ins are the silo's latest and "
    "also guided the fit, so the scores do not show whether joining helped.",
)


def silo_sections(context: Context, silos: Silos) -> list[Section]:
    tables = {name: table for name, (table, _) in silos.items()}
    return [_map(context, tables), _accuracy(silos), *_real_and_synthetic(context, silos), _samples(silos)]


def _map(context: Context, tables: Mapping[str, CheckIns]) -> Section:
    text = "Each user is drawn at the middle of their check-ins. All maps show the same area."
    charts = [figures.silo_map(context.public, name, table) for name, table in tables.items()]
    return Section(title="Where each silo's users are", lead=[text], charts=charts)


def _accuracy(silos: Silos) -> Section:
    validation = {name: model.validation for name, (_, model) in silos.items()}
    rows: list[list[str | int | float]] = []
    for name, by_recommender in validation.items():
        revisits, new = (by_recommender["personal"][part] for part in ("revisits", "new"))
        rows.append([name, revisits.requests, *_or_dashes(revisits.requests, revisits.acc1, revisits.acc10)])
        rows[-1] += [new.requests, *_or_dashes(new.requests, new.acc1, new.acc10)]
    return Section(
        title="Revisits and new places",
        lead=[
            "The personal model on the same check-ins, by whether the user had been to the place before. "
            "Acc@10 is how often it was among the first 10 offered, so higher is better. Habits can be "
            "learnt from few users; new places are where other silos' knowledge can help."
        ],
        columns=[
            "silo",
            *(f"{part}{measure}" for part in ("revisits", "new places") for measure in _MEASURES),
        ],
        rows=rows,
    )


def _or_dashes(requests: int, *shares: float) -> list[str | int | float]:
    return [share if requests else "-" for share in shares]


def _real_and_synthetic(context: Context, silos: Silos) -> list[Section]:
    generator = next(iter(silos.values()))[1].generator
    real = _some_users(context, [table for table, _ in silos.values()])
    if not generator or not real:
        return []
    synthetic = sample_units(generator, context.public, len(real), context.seed)
    text = (
        f"The shared generator invents users. Here {len(real)} of the silos' users, drawn at random, stand "
        "beside as many invented ones. The divergence (Jensen-Shannon) is 0 for equal distributions and 1 "
        "for disjoint ones, so lower is better. Even two samples of users differ, above all in the "
        "popularity of single places."
    )
    histograms = (fidelity.distributions(users, context.public) for users in (real, synthetic))
    charts = figures.real_and_synthetic(context.public, *histograms)
    return [Section(title="Real beside synthetic", lead=[text], charts=charts)]


def _some_users(context: Context, tables: list[CheckIns]) -> list[Unit]:
    sizes = [len(table.users) for table in tables]
    drawn = np.random.default_rng(context.seed).permutation(sum(sizes)) < _USERS_COMPARED
    return [
        unit
        for table, chosen in zip(tables, np.split(drawn, np.cumsum(sizes)[:-1]), strict=True)
        for unit in units(table.select(chosen[table.user]), context)
    ]


def _samples(silos: Silos) -> Section:
    answers = {name: sample(*silo) for name, silo in islice(silos.items(), 3)}
    return Section(
        title="Sample recommendations",
        columns=["silo", *next(iter(answers.values())).columns],
        rows=[[name, *row] for name, answer in answers.items() for row in answer.rows],
        lead=["The score is the estimated probability of a visit."],
        paragraphs=[f"{name}: {text}" for name, answer in answers.items() for text in answer.paragraphs],
    )


def sample(table: CheckIns, model: PlaceModel) -> Section:
    """The new places that a user of median activity would have been offered before their last discovery."""
    title, columns = "Sample recommendations", ["rank", "place", "category", "score", "why"]
    if not len(table):
        return Section(title=title, columns=columns, paragraphs=["This silo has no check-ins."])
    user = np.argsort(np.diff(table.starts), kind="stable")[len(table.users) // 2]
    last = np.flatnonzero(table.first_visits[: table.starts[user + 1]])[-1:]
    user_id, visited = table.users[user], table.place_ids[table.place[last[0]]]
    new_only = CandidateFilter(new_only=True)
    (found,) = model.suggest(
        table, user_id, table.time[last], table.utc_offset[last], _PLACES_SHOWN, new_only
    )
    own = model.feature_store.own_places
    labels = np.array([*own.categories, "-"], object)[own.places.category]
    category = dict(zip(own.names, labels, strict=True))
    when = np.datetime_as_string(table.time[last[0]].astype("datetime64[s]"), "m", timezone="UTC")
    return Section(
        title=title,
        columns=columns,
        rows=[
            [rank, place.poi_id, category.get(place.poi_id, "-"), place.score, place.reason]
            for rank, place in enumerate(found, 1)
        ],
        paragraphs=[f"New places for user {user_id} at {when}, who went to {visited}."],
    )


def released_sections(context: Context, state: State) -> list[Section]:
    generator = generator_state(state) if context.settings.stgan else {}
    paths = sample_units(generator, context.public, _PATHS_SHOWN, context.seed) if generator else []
    text = "From noised releases alone: the larger a dot, the more popular the place is estimated to be."
    if paths:
        text += (
            " The paths are the first moves of synthetic users from the shared generator, not of real ones."
        )
    charts = figures.released_maps(context.public, state[POPULARITY].numpy(), paths)
    return [Section(title="What the silos learnt together", lead=[text], charts=charts)]
