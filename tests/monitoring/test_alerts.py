"""promtool evaluates every alert twice: on series that should fire it, and on a near miss."""

import json
import re
from typing import NamedTuple

import pytest

from monitoring.manifests import rules
from monitoring.rig import DEPLOY, ROOT, tool

pytestmark = pytest.mark.monitoring

DAY = 86_400
NORTH, POI, STAGE = '{silo="north"}', '{dataset="poi"}', '{dataset="poi", stage="teacher"}'
OPERATOR = "operator of north"
JUST_CHANGED = {f"fedkg_job_changed_timestamp_seconds{POI}": "0x20"}
LONG_AGO = {f"fedkg_job_changed_timestamp_seconds{POI}": f"{-DAY}x20"}


class Case(NamedTuple):
    """Series have a value a minute, in promtool's notation, and are judged after 20 minutes."""

    side: str
    alert: str
    actor: str
    fires: dict[str, str]
    quiet: list[dict[str, str]]
    """Each overrides some of `fires`."""


def single(side, alert, actor, series, fires, *quiet):
    return Case(side, alert, actor, {series: fires}, [{series: values} for values in quiet])


def expiring(side, actor, series):
    return single(side, "FedkgCertificateExpiring", actor, series, f"{6 * DAY}x20", f"{20 * DAY}x20")


WAITING, DONE = 'fedkg_job_state{dataset="poi", state="waiting"}', f"fedkg_job_steps_done{POI}"
CHANGE, ERROR = f"fedkg_job_loss_change{STAGE}", f"fedkg_job_loss_change_standard_error{STAGE}"
BEST = f"fedkg_job_best_signal_to_noise_ratio{POI}"
ABLE, UNITS = f"fedkg_silo_units_able_to_pay{NORTH}", f"fedkg_silo_units{NORTH}"
DOWN, RESTART = "1x15 0x4", "1x19 0"
CASES = [
    single("coordinator", "FedkgCoordinatorDown", "admin", 'up{job="fedkg-coordinator"}', DOWN, RESTART),
    single("coordinator", "FedkgSiloDown", OPERATOR, f"fedkg_member_connected{NORTH}", "1x17 0x2", RESTART),
    Case("coordinator", "FedkgJobStalled", "admin", {WAITING: "1x20", DONE: "7x20"},
         [{DONE: "0+1x20"}, {WAITING: "0x20"}, {WAITING: "0x15 1x4"}]),
    single("coordinator", "FedkgJobPausedItself", "admin", f"fedkg_job_paused_itself{POI}", "0x19 1", "0x20"),
    single("coordinator", "FedkgJobFailed", "admin", 'fedkg_job_state{state="failed"}', "0x19 1", "0x20"),
    single("coordinator", "FedkgStepsLost", "admin", 'fedkg_steps_total{outcome="lost"}',
           "0x10 3x9", "0x10 2x9", "50x20"),
    Case("coordinator", "FedkgLossDiverging", "admin",
         {CHANGE: "1x20", ERROR: "0.1x20", f"fedkg_job_released_loss{STAGE}": "3x20", **JUST_CHANGED},
         [{ERROR: "0.5x20"}, {CHANGE: "0.1x20", ERROR: "0.001x20"}, {CHANGE: "-1x20"}, LONG_AGO]),
    Case("coordinator", "FedkgNoiseDrownsSignal", "admin",
         {BEST: "0.3x20", DONE: "30x20", f"fedkg_job_steps_planned{POI}": "84x20", **JUST_CHANGED},
         [{BEST: "0.8x20"}, {DONE: "8x20"}, LONG_AGO]),
    single("coordinator", "FedkgBudgetNearlySpent", OPERATOR, f"fedkg_member_affordable_jobs{NORTH}",
           "0x20", "1x20"),
    expiring("coordinator", OPERATOR, f"fedkg_member_certificate_expiry_timestamp_seconds{NORTH}"),
    expiring("coordinator", "admin", "fedkg_server_certificate_expiry_timestamp_seconds"),
    single("coordinator", "FedkgAuthorityExpiring", "admin", "fedkg_authority_expiry_timestamp_seconds",
           f"{170 * DAY}x20", f"{190 * DAY}x20"),
    single("silo", "FedkgSiloProcessDown", OPERATOR, 'up{job="fedkg-silo", silo="north"}', DOWN, RESTART),
    single("silo", "FedkgSiloCutOff", OPERATOR, f"fedkg_silo_connected{NORTH}", "1x10 0x9", "1x17 0x2"),
    single("silo", "FedkgCoordinatorMoving", OPERATOR, f"fedkg_silo_move_awaiting_approval{NORTH}",
           "0x5 1x14", "0x20", "0x15 1x4"),
    Case("silo", "FedkgBudgetNearlySpent", OPERATOR, {ABLE: "19x20", UNITS: "100x20"},
         [{ABLE: "21x20"}, {ABLE: "0x20", UNITS: "0x20"}]),
    single("silo", "FedkgSiloRestored", OPERATOR, f"fedkg_silo_record_charged_timestamp_seconds{NORTH}",
           "600x20", f"{-2 * DAY}x20"),
    expiring("silo", OPERATOR, f"fedkg_silo_certificate_expiry_timestamp_seconds{NORTH}"),
    single("silo", "FedkgModelStale", OPERATOR, f"fedkg_silo_model_created_timestamp_seconds{NORTH}",
           f"{-15 * DAY}x20", f"{-13 * DAY}x20"),
    single("silo", "FedkgRefitFailed", OPERATOR, f"fedkg_silo_refit_failures_total{NORTH}",
           "0x10 1x9", "1x20"),
    single("silo", "FedkgDataRejected", OPERATOR, f"fedkg_silo_data_rejected{NORTH}", "0x15 1x4", "1x15 0x4"),
    single("silo", "FedkgErasureOverdue", OPERATOR, f"fedkg_silo_erasure_wait_seconds{NORTH}",
           f"{DAY}x20", "600x20"),
    single("silo", "FedkgSwapFailing", OPERATOR, f"fedkg_serve_swap_failing{NORTH}", "0x10 1x9", "0x17 1x2"),
]  # fmt: skip


def promtool_test(series, expected):
    """All alerts that fire are compared, so none may fire that the case does not name."""
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname, actor, side) (ALERTS{alertstate="firing"})',
                "eval_time": "20m",
                "exp_samples": [{"labels": labels, "value": 1} for labels in expected],
            }
        ],
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.side}-{case.alert}")
def test_an_alert_fires_only_when_it_should(case, tmp_path):
    firing = f'{{alertname="{case.alert}", actor="{case.actor}", side="{case.side}"}}'
    tests = [
        promtool_test(case.fires, [firing]),
        *(promtool_test(case.fires | each, []) for each in case.quiet),
    ]
    file = tmp_path / "test.yml"
    file.write_text(
        json.dumps({"rule_files": [f"{DEPLOY}/prometheus/{case.side}.rules.yml"], "tests": tests})
    )
    assert "SUCCESS" in tool("promtool", "test", "rules", file)


def test_every_alert_has_a_case_and_a_runbook_entry():
    alerts = [(side, rule) for side in ("coordinator", "silo") for rule in rules(side) if "alert" in rule]
    assert [(side, rule["alert"]) for side, rule in alerts] == [(case.side, case.alert) for case in CASES]
    entries = re.findall(r"^### (Fedkg\w+)$", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert {rule["alert"] for _, rule in alerts} == set(entries)
    for _, rule in alerts:
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{rule['alert'].lower()}"


def test_the_configuration_is_valid():
    assert "SUCCESS" in tool("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
