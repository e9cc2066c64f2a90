"""The source of the three dashboards. `python deploy/grafana/build.py [FOLDER]` writes their JSON."""

import sys
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import Dashboard, QueryVariable
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import VariableRefresh
from panels import SOURCE, Colours, Panel, bars, board, lines, names, number, verdict

STAGE = "{{dataset}} {{stage}}"
CONDITIONS = "(delta {{delta}}, c = {{c}}, unit: {{unit}})"
RECENT = "[$__rate_interval]"
BUDGET_COLOURS: Colours = [(None, "red"), (0.2, "orange"), (0.5, "green")]
EXPIRY_COLOURS: Colours = [(None, "red"), (7 * 86_400, "green")]
BUDGET_LEFT = "The mean part of the cap, in mu², that users or series have neither spent nor reserved."
OWN = 'silo=~"$silo"'


def training() -> Dashboard:
    doing = "fedkg_job_stage_info * ignoring (task, stage, state) group_left (state) (fedkg_job_state == 1)"
    rows: list[list[Panel]] = [
        [
            *verdict('side="coordinator"', "instance:fedkg_coordinator:up"),
            names("Job", "Each data set's current or last job. `fedkg admin jobs` says why one waits.",
                  {"{{dataset}}: {{state}}, {{stage}}": doing}),
            number("Silos", "1 for each silo that is connected.", "bool_on_off",
                   {"{{silo}}": "fedkg_member_connected"}, [(None, "red"), (1, "green")]),
        ],
        [
            lines("Progress", "The job's steps, lost ones included.", "percentunit",
                  {"{{dataset}}": "fedkg_job_steps_done / fedkg_job_steps_planned"}).min(0).max(1),
            lines("Round", "In the stage under way.", "none",
                  {"{{dataset}}": "fedkg_job_round",
                   "{{dataset}} planned": "fedkg_job_rounds_planned"}).min(0).decimals(0),
            lines("Cohort", "Below the least cohort a job waits, and spends nothing.", "none",
                  {"connected": "sum(fedkg_member_connected)", "training": "fedkg_cohort_size",
                   "least for {{dataset}}": "fedkg_job_least_cohort"}).min(0).decimals(0),
            lines("Lost steps",
                  "A step is lost if a member does not answer in time. It still costs budget.", "none",
                  {"{{dataset}}": "fedkg_job_steps_lost"}).min(0).decimals(0),
        ],
        [
            lines("Released loss",
                  "Per unit, in each stage's last finished round. It is noisy, even below 0.", "none",
                  {STAGE: "fedkg_job_released_loss"}),
            lines("Loss change",
                  "The last round against earlier ones, in standard errors. Above 5 is a rise.", "none",
                  {STAGE: "fedkg_job_loss_change / fedkg_job_loss_change_standard_error"}),
            lines("Signal to noise",
                  "It falls as a stage converges, but the best round should pass 0.5.", "none",
                  {"{{dataset}} best round": "fedkg_job_best_signal_to_noise_ratio",
                   STAGE: "fedkg_job_signal_to_noise_ratio"}).min(0),
        ],
        [
            lines("ST-GAN and GKD losses",
                  "Computed from totals. The other ST-GAN losses are released ones.", "none",
                  {STAGE + " {{reading}}": "fedkg_job_reading"}),
            lines("Units clipped",
                  "Itself released, and so noisy. Some stages clip nearly all by design.", "percentunit",
                  {STAGE: "fedkg_job_clipped_ratio"}).min(0).max(1),
            lines("Units",
                  "The released count of users or series. If stages disagree, noise dominates.", "short",
                  {STAGE: "fedkg_job_released_units"}),
        ],
        [
            lines("Step time by phase",
                  "`collect` is the slowest silo's. The others are the coordinator's own.", "s",
                  {"{{phase}}": f"rate(fedkg_step_phase_duration_seconds_sum{RECENT})"
                                f" / rate(fedkg_step_phase_duration_seconds_count{RECENT})"}),
            bars("Slowest silos", "How long each one's last release took. A step waits for all.", "s",
                 {"{{silo}}": "sort_desc(fedkg_member_answer_seconds)"}, [(None, "blue")]),
            lines("Releases received", "From all silos together.", "Bps",
                  {"received": f"rate(fedkg_received_bytes_total{RECENT})"}),
        ],
        [
            lines("Calls", "By outcome. The coordinator's log explains `internal`.", "reqps",
                  {"{{code}}": f"sum by (code) (rate(fedkg_rpcs_total{RECENT}))"}),
            number("Epsilon spent", "By the current or last job, and those that it descends from.", "none",
                   {"{{dataset}} " + CONDITIONS: "fedkg_job_epsilon_spent"}).decimals(2),
            number("Certificates expire in", "They renew by themselves after a third of their life.", "s",
                   {"coordinator": "fedkg_server_certificate_expiry_timestamp_seconds - time()",
                    "{{silo}}": "fedkg_member_certificate_expiry_timestamp_seconds - time()"},
                   EXPIRY_COLOURS),
        ],
    ]  # fmt: skip
    return board("training", "fedkg: training health", "From the coordinator's metrics.", rows)


def budgets() -> Dashboard:
    inside, at_silo = "Only inside a silo's firewall.", "{{silo}} {{dataset}}"
    scraped = '{__name__=~"instance:fedkg_(coordinator|silo):up"}'
    rows: list[list[Panel]] = [
        [
            *verdict('alertname="FedkgBudgetNearlySpent"', scraped),
            number("Jobs left",
                   "How many more like the last each silo says that it can pay for.", "none",
                   {at_silo: "fedkg_member_affordable_jobs"}, [(None, "red"), (1, "orange"), (2, "green")]),
        ],
        [
            lines("Epsilon of the job", "With its lost steps, and the jobs that it descends from.", "none",
                  {"{{dataset}} spent " + CONDITIONS: "fedkg_job_epsilon_spent",
                   "{{dataset}} planned " + CONDITIONS: "fedkg_job_epsilon_planned"}).min(0),
            lines("Epsilon of all jobs", f"The most that any user or series has spent. {inside}", "none",
                  {f"{at_silo} spent {CONDITIONS}": "fedkg_silo_epsilon_spent",
                   f"{at_silo} cap {CONDITIONS}": "fedkg_silo_epsilon_cap"}).min(0),
        ],
        [
            bars("Budget left", f"{BUDGET_LEFT} {inside}", "percentunit",
                 {at_silo: "fedkg_silo_budget_left_ratio"}, BUDGET_COLOURS).max(1),
            number("Epsilon left for one job",
                   f"Costs add in mu², so it exceeds cap less spent. {inside}", "none",
                   {f"{at_silo} {CONDITIONS}": "fedkg_silo_epsilon_left"}).decimals(2),
        ],
        [
            lines("Who can pay", f"Users or series who can pay for a job like the latest. {inside}", "short",
                  {f"{at_silo} can pay": "fedkg_silo_units_able_to_pay",
                   f"{at_silo} all": "fedkg_silo_units"}).min(0),
            number("Jobs left this year", f"Like the latest, under `epsilon_per_year`. {inside}", "none",
                   {at_silo: "fedkg_silo_jobs_left_this_year"}),
        ],
    ]  # fmt: skip
    return board(
        "budgets", "fedkg: privacy budgets", "Each side sees the panels that its metrics fill.", rows
    )


def _quantiles(histogram: str, labels: str = "") -> dict[str, str]:
    rates = f"sum by (le) (rate({histogram}_bucket{{{OWN}{labels}}}{RECENT}))"
    return {"median": f"histogram_quantile(0.5, {rates})", "p99": f"histogram_quantile(0.99, {rates})"}


def silo() -> Dashboard:
    own = f"{{{OWN}}}"
    rows: list[list[Panel]] = [
        [
            *verdict(f'side="silo", {OWN}', f"instance:fedkg_silo:up{own}"),
            number("Link", "Whether the coordinator answers. If not, run `fedkg silo doctor`.", "bool_on_off",
                   {"coordinator": f"fedkg_silo_connected{own}"}, [(None, "red"), (1, "green")]),
            number("Budget left", BUDGET_LEFT, "percentunit",
                   {"{{dataset}}": f"fedkg_silo_budget_left_ratio{own}"}, BUDGET_COLOURS),
        ],
        [
            lines("Gain from joining",
                  "Over a model fitted alone, with its 95% interval. Above zero is better.", "none",
                  {"{{dataset}} {{metric}}, {{rows}}: {{bound}}": f"fedkg_silo_gain{own}"}),
            lines("Validation",
                  "On the silo's latest rows. For Acc@1 higher is better, for WAPE lower.", "percentunit",
                  {"{{dataset}} {{metric}}: {{model}}": f"fedkg_silo_validation_score{own}"}),
            lines("PKD loss and fitted weights", "From fitting the model in use.", "none",
                  {"{{dataset}} {{reading}}": f"fedkg_silo_fit_reading{own}"}),
        ],
        [
            number("Model age", "`fedkg silo refresh` refits it, and spends no budget.", "s",
                   {"{{dataset}}": f"time() - fedkg_silo_model_created_timestamp_seconds{own}"},
                   [(None, "green"), (14 * 86_400, "red")]),
            number("Data age", "Of the newest row that the model in use has seen.", "s",
                   {"{{dataset}}": f"time() - fedkg_silo_data_newest_timestamp_seconds{own}"}),
            number("Epsilon spent", "The most that any user or series has spent.", "none",
                   {"{{dataset}} " + CONDITIONS: f"fedkg_silo_epsilon_spent{own}"}).decimals(2),
            number("Epsilon of the model", "Over all jobs that the model in use descends from.", "none",
                   {"{{dataset}} " + CONDITIONS: f"fedkg_silo_model_epsilon{own}"}).decimals(2),
            number("Certificate expires in", "The agent renews it while it is connected.", "s",
                   {"agent": f"fedkg_silo_certificate_expiry_timestamp_seconds{own} - time()"},
                   EXPIRY_COLOURS),
        ],
        [
            lines("Serving latency", "Needs `fedkg silo serve`, scraped as the job fedkg-serve.", "s",
                  _quantiles("fedkg_serve_request_duration_seconds")),
            lines("Time per release", "The other members wait for the slowest.", "s",
                  _quantiles("fedkg_silo_answer_duration_seconds", ', kind="step"')),
            lines("Releases sent", "All noised and masked.", "Bps",
                  {"sent": f"rate(fedkg_silo_released_bytes_total{own}{RECENT})"}),
            lines("Refusals and failed refits", "Since the agent started. Its log gives the causes.", "none",
                  {"refusals": f"sum(fedkg_silo_refusals_total{own})",
                   "failed refits": f"fedkg_silo_refit_failures_total{own}"}).min(0).decimals(0),
        ],
    ]  # fmt: skip
    choice = (
        QueryVariable("silo").label("Silo").datasource(SOURCE).refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    built = board("silo", "fedkg: silo", "These metrics depend on the silo's data. Keep them inside.", rows)
    return built.with_variable(choice.query("label_values(instance:fedkg_silo:up, silo)"))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("dashboards")
    for make in training, budgets, silo:
        text = JSONEncoder(indent=2, sort_keys=True).encode(make().build())
        (folder / f"{make.__name__}.json").write_text(text + "\n", encoding="utf-8")
