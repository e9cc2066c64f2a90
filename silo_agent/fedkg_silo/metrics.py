"""A silo's metrics. They depend on its data, so they must stay inside its firewall."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from operator import attrgetter

from prometheus_client import Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily

from fedkg.service.metrics import EPSILON_LABELS, AtScrape, gauge, new_registry
from fedkg.task.card import read_card
from fedkg.transport.member import awaiting_approval
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.admission import least_colluders
from fedkg_silo.budget import budgets
from fedkg_silo.gains import gain_metrics
from fedkg_silo.home import Home
from fedkg_silo.upkeep_metrics import upkeep_metrics
from fedkg_silo.versions import Versions
from fedkg_silo.worker import Worker

_COUNTS = [
    ("fedkg_silo_units", "Users or series in the data set, when it was last read.", attrgetter("units")),
    (
        "fedkg_silo_units_able_to_pay",
        "Those who can pay for one more job like the latest.",
        attrgetter("units_able_to_pay"),
    ),
    (
        "fedkg_silo_jobs_left_this_year",
        "How many more such jobs the yearly limit allows now.",
        attrgetter("jobs_left_this_year"),
    ),
]


class SiloMetrics:
    def __init__(self, home: Home, worker: Worker) -> None:
        self._home, self._worker = home, worker
        self.registry = registry = new_registry()
        self.connected = Gauge("fedkg_silo_connected", "1 while the coordinator answers.", registry=registry)
        self._seconds = Histogram(
            "fedkg_silo_answer_duration_seconds",
            "Time to answer an instruction, by its kind.",
            ["kind"],
            buckets=[0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300],
            registry=registry,
        )
        self._sent = Counter("fedkg_silo_released_bytes", "Bytes of releases sent.", registry=registry)
        self._refusals = Counter(
            "fedkg_silo_refusals", "Instructions refused.", ["reason"], registry=registry
        )
        for name, reason in wire.Reason.items():
            if reason:
                self._refusals.labels(name.lower())
        registry.register(AtScrape(self._state))

    def answering(self, instruction: wire.Instruction) -> AbstractContextManager[object]:
        return self._seconds.labels(instruction.WhichOneof("kind") or "idle").time()

    def count(self, report: wire.Report) -> None:
        self._sent.inc(0 if report.release.offset else report.release.whole_length)
        if report.refused:
            self._refusals.labels(wire.Reason.Name(report.refused).lower()).inc()

    def _state(self) -> Iterator[Metric]:
        credentials = self._home.credentials()
        waiting = awaiting_approval(credentials, self._home.policy.follow_moves_to) is not None
        yield gauge(
            "fedkg_silo_move_awaiting_approval",
            "1 while the coordinator has announced an address that the silo would not dial.",
            [],
            [([], waiting)],
        )
        expires = credentials.own.expires.timestamp()
        yield gauge(
            "fedkg_silo_certificate_expiry_timestamp_seconds",
            "When the silo's certificate expires.",
            [],
            [([], expires)],
        )
        yield CounterMetricFamily("fedkg_silo_refit_failures", "Refits that failed.", self._worker.failures)
        yield from self._budgets()
        yield from self._models()
        yield from gain_metrics(self._home.registry.now().datasets.values())
        yield from upkeep_metrics(self._home, self._home.registry.now().datasets.values())

    def _budgets(self) -> Iterator[Metric]:
        found, least = budgets(self._home, read_data=False), least_colluders(self._home)
        spent, caps, left = [], [], []
        for budget in found:
            conditions, c = [budget.dataset, budget.unit, f"{budget.delta:g}"], budget.c or least
            spent.append(([*conditions, c], budget.epsilon_spent))
            # Jobs to come may tolerate as few colluders as the policy allows.
            caps.append(([*conditions, min(c, least)], budget.epsilon_cap))
            left.append(([*conditions, least], budget.epsilon_left))
        for name, meaning, samples in [
            ("spent", "The most that any user or series has spent, at the policy's delta.", spent),
            ("cap", "The policy's cap on what one user or series may spend.", caps),
            ("left", "The largest epsilon that one more job could have.", left),
        ]:
            yield gauge(f"fedkg_silo_epsilon_{name}", meaning, EPSILON_LABELS, samples)
        yield gauge(
            "fedkg_silo_budget_left_ratio",
            "The mean part of the cap, in mu², that users or series have neither spent nor reserved.",
            ["dataset"],
            [([budget.dataset], budget.share_left) for budget in found],
        )
        for name, meaning, value in _COUNTS:
            yield gauge(name, meaning, ["dataset"], [([each.dataset], value(each)) for each in found])
        yield gauge(
            "fedkg_silo_record_charged_timestamp_seconds",
            "When peers last showed that the silo was restored or copied, or 0.",
            [],
            [([], max((charge.time for charge in self._home.ledger.charges()), default=0))],
        )

    def _models(self) -> Iterator[Metric]:
        paths = {name: Versions(self._home, name).in_use() for name in self._home.registry.now().datasets}
        cards = {name: read_card(path) for name, path in paths.items() if path}
        yield gauge(
            "fedkg_silo_model_epsilon",
            "Epsilon of the model in use, over all jobs that it descends from.",
            EPSILON_LABELS,
            [
                ([name, stated.unit, f"{stated.delta:g}", stated.colluders], stated.epsilon)
                for name, card in cards.items()
                if (stated := card.guarantee)
            ],
        )
        yield gauge(
            "fedkg_silo_model_created_timestamp_seconds",
            "When the model in use was fitted.",
            ["dataset"],
            [([name], card.created.timestamp()) for name, card in cards.items()],
        )
        yield gauge(
            "fedkg_silo_data_newest_timestamp_seconds",
            "The newest row that the model in use has seen.",
            ["dataset"],
            [([name], _seconds(card.newest_row)) for name, card in cards.items() if card.newest_row],
        )
        yield gauge(
            "fedkg_silo_validation_score",
            "Each model's score on the silo's own latest data.",
            ["dataset", "metric", "model"],
            [([name, card.metric, k], v) for name, card in cards.items() for k, v in card.scores.items()],
        )
        yield gauge(
            "fedkg_silo_fit_reading",
            "The PKD loss and other metrics from fitting the model in use.",
            ["dataset", "reading"],
            [([name, k], v) for name, card in cards.items() for k, v in card.metrics.items()],
        )


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
