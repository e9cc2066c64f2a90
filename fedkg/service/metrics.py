"""A service's Prometheus endpoint: a registry of its own, on a listener of its own."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from fedkg.errors import InputError
from fedkg.transport.address import host_and_port

Sample = tuple[Iterable[object], float]
"""Label values, and a value."""

EPSILON_LABELS = ("dataset", "unit", "delta", "c")
"""An epsilon means nothing without them."""


def new_registry(pid: int | str = "self") -> CollectorRegistry:
    """It reports the memory and CPU time of the process `pid`."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(pid=lambda: pid, registry=registry)
    return registry


def gauge(name: str, meaning: str, labels: Iterable[str], samples: Iterable[Sample]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=list(labels))
    for values, value in samples:
        family.add_metric([str(label) for label in values], value)
    return family


class AtScrape(Collector):
    """Gauges of state are read from the store at each scrape, so they are right after a restart."""

    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()


@contextmanager
def serving_metrics(registry: CollectorRegistry, address: str) -> Iterator[None]:
    try:
        host, port = host_and_port(address)
        server, _ = start_http_server(port, host, registry)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot serve metrics on {address}: {error}; choose another with --metrics"
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
