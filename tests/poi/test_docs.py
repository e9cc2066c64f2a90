from fedkg.tasks.poi import serving


def test_the_examples_run(run_manual):
    names, blocks = run_manual("places.md")
    run = names["run"]
    response = serving.answer(run.models["north"], run.tables["north"], serving.Request.parse(blocks["json"]))
    assert [place.poi_id for place in response.places] == ["cafe", "office"]
