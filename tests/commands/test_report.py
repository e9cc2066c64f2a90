from fedkg.engine.history import StepRecord, summarise
from fedkg.reports import page
from fedkg.reports.run import Run
from fedkg.reports.section import Section


def test_users_text_stays_text_in_the_page(monkeypatch):
    text = '<script>alert("x")</script>'
    section = Section(title=text, paragraphs=[text], columns=[text, "n"], rows=[[text, 1234]])
    monkeypatch.setattr(page, "sections_of", lambda run: [section])
    html = page.render(Run(task="poi", method=text, context=None))
    assert "<script" not in html and html.count("&lt;script&gt;") >= 6 and ">1,234</td>" in html


def test_a_rounds_loss_is_per_unit_by_the_whole_stages_count_and_skips_lost_steps():
    history = [
        StepRecord(0, "fit", 0, False, {"units": 150, "loss": 300, "clipped": 250}),
        StepRecord(1, "fit", 0, True, {}),
        StepRecord(2, "fit", 1, False, {"units": 50, "loss": 100, "clipped": -5}),
    ]
    rounds = [(each.last_step, each.metrics["loss"], each.metrics["clipped"]) for each in summarise(history)]
    assert rounds == [(1, 3, 1), (2, 1, 0)]
