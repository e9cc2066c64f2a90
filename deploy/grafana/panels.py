"""The kinds of panel that the dashboards use, built with Grafana's Foundation SDK."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as modes
from grafana_foundation_sdk.models import dashboard as model

Panel = stat.Panel | bargauge.Panel | timeseries.Panel
Kind = TypeVar("Kind", stat.Panel, bargauge.Panel, timeseries.Panel)
Queries = Mapping[str, str]
"""PromQL, by legend."""
Colours = Sequence[tuple[float | None, str]]
"""Each colour holds from its value upwards."""

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
PLAIN: Colours = [(None, "text")]


def _filled(panel: Kind, title: str, description: str, unit: str, queries: Queries) -> Kind:
    for name, (legend, expression) in zip(ascii_uppercase, queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(name).expr(expression).legend_format(legend).datasource(SOURCE)
        panel.with_target(query.range() if isinstance(panel, timeseries.Panel) else query.instant())
    return panel.title(title).description(description).unit(unit).datasource(SOURCE)


def _thresholds(colours: Colours) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(value, colour) for value, colour in colours]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def number(title: str, description: str, unit: str, queries: Queries, colours: Colours = PLAIN) -> stat.Panel:
    return (
        _filled(stat.Panel(), title, description, unit, queries)
        .reduce_options(_last_value())
        .thresholds(_thresholds(colours))
        .color_mode(modes.BigValueColorMode.VALUE)
        .graph_mode(modes.BigValueGraphMode.NONE)
        # Grafana would leave out the legend of a lone series, and with it an epsilon's conditions.
        .text_mode(modes.BigValueTextMode.VALUE_AND_NAME)
    )


def names(title: str, description: str, queries: Queries, colours: Colours = PLAIN) -> stat.Panel:
    return number(title, description, "none", queries, colours).text_mode(modes.BigValueTextMode.NAME)


def bars(title: str, description: str, unit: str, queries: Queries, colours: Colours) -> bargauge.Panel:
    [legend] = queries
    return (
        _filled(bargauge.Panel(), title, description, unit, queries)
        .reduce_options(_last_value())
        .thresholds(_thresholds(colours))
        .orientation(modes.VizOrientation.HORIZONTAL)
        .display_mode(modes.BarGaugeDisplayMode.BASIC)
        # Without a display name, a lone bar has no label.
        .display_name(re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", legend))
        .min(0)
    )


def lines(title: str, description: str, unit: str, queries: Queries) -> timeseries.Panel:
    return (
        _filled(timeseries.Panel(), title, description, unit, queries)
        .line_interpolation(modes.LineInterpolation.STEP_AFTER)
        .legend(common.VizLegendOptions().show_legend(True).placement(modes.LegendPlacement.BOTTOM))
    )


def verdict(selector: str, scraped: str) -> list[Panel]:
    """Is it healthy, and if not, who must act? The rules record `scraped`, so no rules give no data."""
    firing = f'ALERTS{{alertstate="firing", {selector}}}'
    quiet, colours = f"0 * count({scraped})", [(None, "green"), (1, "red")]
    words: list[model.ValueMapping] = [
        model.ValueMap({"0": model.ValueMappingResult("Healthy", "green")}),
        model.RangeMap(model.DashboardRangeMapOptions(1, None, model.ValueMappingResult("Unhealthy", "red"))),
    ]
    unknown = "No data means that nothing is scraped, or that the alerting rules are not loaded."
    nobody = f'label_replace({quiet}, "duty", "Nobody", "", "")'
    duties = f'max by (duty) (label_join({firing}, "duty", ": ", "actor", "alertname"))'
    return [
        number(
            "Health",
            f"Whether any alert fires. {unknown}",
            "none",
            {"": f"count({firing}) or {quiet}"},
            colours,
        )
        .mappings(words)
        .text_mode(modes.BigValueTextMode.VALUE)
        .color_mode(modes.BigValueColorMode.BACKGROUND),
        names(
            "Who must act",
            "Each alert that fires, and whose it is. docs/monitoring.md says what to do.",
            {"{{duty}}": f"{duties} or on () {nobody}"},
            colours,
        ).orientation(modes.VizOrientation.HORIZONTAL),
    ]


def board(uid: str, title: str, description: str, rows: Sequence[Sequence[Panel]]) -> dashboard.Dashboard:
    built = (
        dashboard.Dashboard(title)
        .uid(f"fedkg-{uid}")
        .description(description)
        .tags(["fedkg"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(dashboard.DashboardLink("fedkg").type(model.DashboardLinkType.DASHBOARDS).tags(["fedkg"]))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for down, row in enumerate(rows):
        for across, panel in enumerate(row, start=1):
            built.with_panel(panel.id(10 * down + across).span(24 // len(row)).height(8 if down else 5))
    return built
