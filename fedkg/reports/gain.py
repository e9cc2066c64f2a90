"""The gain from joining, as sections and sentences."""

from collections.abc import Mapping

from fedkg.reports.charts import GREY, Bar, Bars
from fedkg.reports.section import Cell, Figure, Section, counted
from fedkg.task.gain import Gain, GainPart, over_silos

GAIN_COLUMNS = ["rows", "alone", "joined", "gain", "95% interval", "result"]
_COLOURS = {"better": 3, "worse": 8}
_ALL = "all silos"


def gain_cells(part: GainPart | None) -> list[Cell]:
    if part is None:
        return [*["-"] * 5, "too little data"]
    low, high = (part.written(end, "+") for end in part.interval)
    figures = (
        part.written(part.alone),
        part.written(part.joined),
        part.written(part.gain, "+"),
        f"{low} to {high}",
    )
    return [part.rows, *map(Figure, figures), part.verdict]


def gain_bars(title: str, parts: Mapping[str, GainPart]) -> Bars:
    bars = [
        Bar(
            label,
            part.gain,
            f"{part.written(part.gain, '+')}, {part.verdict}",
            part.interval,
            _COLOURS.get(part.verdict, GREY),
        )
        for label, part in parts.items()
    ]
    return Bars(title=title, bars=bars)


def method_of(gain: Gain) -> list[str]:
    return [
        "The joined model is fitted with the consortium's shared model, and the other on the silo's data "
        f"alone. Both answer for the same held-out rows. {gain.explanation}",
        "A positive gain means that the joined model did better. Where the 95% interval includes zero, the "
        "difference could be chance.",
    ]


def conclusion_of(gains: Mapping[str, Gain]) -> list[str]:
    together = over_silos(list(gains.values()))
    verdicts = [gain.parts[0].verdict for gain in gains.values() if gain.parts]
    if not verdicts:
        return [together.sentence]
    better, worse = verdicts.count("better"), verdicts.count("worse")
    return [
        together.sentence,
        f"That is the mean over {counted(len(verdicts), 'silo')}. Taken one by one, {better or 'none'} did "
        f"measurably better than alone, and {worse or 'none'} did measurably worse.",
    ]


def gain_section(gains: Mapping[str, Gain]) -> Section:
    together = over_silos(list(gains.values()))
    wholes = [(name, gain.parts[0] if gain.parts else None) for name, gain in gains.items()]
    pooled = [(f"{_ALL}: {part.name}" if at else _ALL, part) for at, part in enumerate(together.parts)]
    title = f"Gain in {together.metric} over fitting alone, with its interval"
    return Section(
        title="Did joining help?",
        lead=method_of(together),
        charts=[gain_bars(title, {name: part for name, part in wholes + pooled if part})] if pooled else [],
        columns=["silo", *GAIN_COLUMNS],
        rows=[[name, *gain_cells(part)] for name, part in wholes + pooled],
    )


def slices_section(gains: Mapping[str, Gain]) -> list[Section]:
    rows = [[f"{name}: {p.name}", *gain_cells(p)] for name, gain in gains.items() for p in gain.parts[1:]]
    lead = "A silo's intervals here are widened so that all of them hold together with 95%."
    columns = ["silo and case", *GAIN_COLUMNS]
    return [Section(title="Where it helped", lead=[lead], columns=columns, rows=rows)] if rows else []
