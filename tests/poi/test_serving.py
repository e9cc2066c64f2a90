import numpy as np
import pytest

from fedkg.errors import InputError
from fedkg.tasks.poi import serving
from fedkg.tasks.poi.common.places import position_km

NOW = "2024-01-09T08:30:00Z"
CENTRE = {"latitude": 48.04, "longitude": 2.06}


@pytest.fixture
def post(run, model):
    def post(**fields):
        return serving.answer(model, run.tables["east"], serving.Request.parse({"timestamp": NOW} | fields))

    return post


def ids(response):
    return [place.poi_id for place in response.places]


def test_a_known_user_and_their_history_get_the_answer_of_recommend(post, model, frames, ask):
    own = frames["east"].query("user_id == 'east-0'")
    history = own[["poi_id", "timestamp", "latitude", "longitude"]].to_dict("records")
    expected = [place.poi_id for place in ask(model, own, "east-0", NOW)]
    assert ids(post(user_id="east-0")) == ids(post(user_id="east-0", history=history[::-1])) == expected
    anonymous = post(history=[{key: row[key] for key in ("poi_id", "timestamp")} for row in history])
    assert ids(anonymous)[0] == expected[0] and anonymous.history_rows == len(own)


@pytest.mark.parametrize("fields", [{}, {"user_id": "nobody"}, {"history": []}, {"timestamp": None}])
def test_no_history_still_gets_an_answer(post, fields):
    response = post(**fields)
    assert response.history_rows == 0 and len(set(ids(response))) == 10
    assert {place.reason for place in response.places} == {"popular"}


@pytest.mark.parametrize("user_id", ["east-0", "nobody"])
@pytest.mark.parametrize("radius_km", [None, 0.001, 1.5])
@pytest.mark.parametrize("categories", [None, ["Bar", "cafe"]])
@pytest.mark.parametrize("new_only", [False, True])
def test_filters_give_exactly_the_places_that_fit(
    post, frames, catalog_frame, user_id, radius_km, categories, new_only
):
    places = catalog_frame
    km = np.linalg.norm(
        position_km(places.latitude, places.longitude) - position_km(*CENTRE.values()), axis=1
    )
    fits = km <= (radius_km or np.inf)
    if categories:
        fits &= places.category != "office"
    if new_only:
        fits &= ~places.poi_id.isin(frames["east"].poi_id[frames["east"].user_id == user_id])
    filters = CENTRE | {
        "user_id": user_id,
        "radius_km": radius_km,
        "categories": categories,
        "new_only": new_only,
    }
    assert sorted(ids(post(k=200, **filters))) == sorted(places.poi_id[fits])
    few = ids(post(k=3, **filters))
    assert len(few) == min(3, fits.sum()) and set(few) <= set(places.poi_id[fits])


def test_a_radius_alone_lies_around_the_last_check_in(post, frames):
    last = frames["east"].query("user_id == 'east-0'").poi_id.iloc[-1]
    assert ids(post(user_id="east-0", radius_km=0.001)) == [last]


def test_requests_together_get_what_each_gets_alone(post, run, model, frames):
    history = frames["east"][["poi_id", "timestamp"]].to_dict("records")
    bodies = [
        {"user_id": "east-0", "k": 3},
        {"user_id": "east-0", "history": history[:5]},
        {"user_id": "east-0", "history": history[30:50], "k": 120},
        {"user_id": "east-1", "new_only": True} | CENTRE,
        {"user_id": "east-1", "new_only": True},
        {"categories": ["bar"]},
    ]
    requests = [serving.Request.parse({"timestamp": NOW} | body) for body in bodies]
    for body, response in zip(bodies, serving.answer_many(model, run.tables["east"], requests), strict=True):
        alone = post(**body)
        assert (ids(response)[:10], response.history_rows) == (ids(alone)[:10], alone.history_rows)
        assert [each.score for each in response.places] == pytest.approx(
            [each.score for each in alone.places], rel=1e-3
        )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"latitude": 48}, "both latitude and longitude"),
        ({"radius_km": 1}, "radius_km needs"),
        ({"categories": ["zoo"]}, "zoo"),
        ({"timestamp": "2024-01-09T08:30:00"}, "timezone"),
        ({"k": 0}, "k:"),
    ],
)
def test_a_bad_request_names_its_fault(post, fields, cause):
    with pytest.raises(InputError, match=cause):
        post(**fields)
