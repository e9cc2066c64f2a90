"""`admin submit --period`, for one job and for a schedule."""

from datetime import UTC, datetime

import pytest

from federations import COORDINATOR
from fedkg.errors import FedkgError
from fedkg_coordinator.home import Home
from fedkg_coordinator.server import assemble


def test_a_job_names_its_period_and_each_scheduled_run_takes_its_own(federation):
    federation.start_coordinator()
    submit = "admin", "submit", "sales", "--period"
    with pytest.raises(FedkgError, match="each run needs a period of its own"):
        federation.run(COORDINATOR, *submit, "2026-Q3", "--cron", "0 0 1 1 *")
    federation.run(COORDINATOR, *submit, "last-quarter", "--at", "2040-04-01T00:30+09:00")
    federation.run(COORDINATOR, *submit, "last-year", "--cron", "0 0 1 1 *", "--zone", "Asia/Tokyo")
    federation.stop(COORDINATOR)
    service = assemble(Home(federation.home(COORDINATOR) / "coordinator")).service
    [schedule] = service.schedules.all()
    service.schedules.queue_due(schedule.next_run)
    ending_year = datetime.fromtimestamp(schedule.next_run, UTC).year
    assert [service.jobs.get(number).spec.period for number in (1, 2)] == ["2040-Q1", str(ending_year)]
