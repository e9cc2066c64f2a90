# For the Prometheus beside the coordinator. The label `actor` says who must act.
groups:
  - name: fedkg-coordinator
    rules:
      - record: instance:fedkg_coordinator:up
        expr: up{job="fedkg-coordinator"}

      # A job can end between two looks at the dashboard, so its faults are shown for an hour more.
      - record: dataset:fedkg_job_idle_seconds:recent
        expr: time() - fedkg_job_changed_timestamp_seconds < 3600

      - alert: FedkgCoordinatorDown
        expr: instance:fedkg_coordinator:up == 0
        for: 2m
        labels: {severity: critical, side: coordinator, actor: admin}
        annotations:
          summary: The coordinator does not answer.
          runbook: docs/monitoring.md#fedkgcoordinatordown

      - alert: FedkgSiloDown
        expr: fedkg_member_connected == 0
        for: 1m
        labels: {severity: warning, side: coordinator, actor: "operator of {{ $labels.silo }}"}
        annotations:
          summary: "{{ $labels.silo }} is not connected to the coordinator."
          runbook: docs/monitoring.md#fedkgsilodown

      - alert: FedkgJobStalled
        expr: |
          changes(fedkg_job_steps_done[5m]) == 0
          and ignoring (state) fedkg_job_state{state=~"running|waiting"} == 1
        for: 10m
        labels: {severity: warning, side: coordinator, actor: admin}
        annotations:
          summary: "The job on {{ $labels.dataset }} has taken no step for over 10 minutes."
          runbook: docs/monitoring.md#fedkgjobstalled

      - alert: FedkgJobPausedItself
        expr: fedkg_job_paused_itself == 1
        labels: {severity: critical, side: coordinator, actor: admin}
        annotations:
          summary: "The job on {{ $labels.dataset }} has paused itself, and waits for an admin."
          runbook: docs/monitoring.md#fedkgjobpauseditself

      - alert: FedkgJobFailed
        expr: fedkg_job_state{state="failed"} == 1
        labels: {severity: critical, side: coordinator, actor: admin}
        annotations:
          summary: "The last job on {{ $labels.dataset }} failed."
          runbook: docs/monitoring.md#fedkgjobfailed

      - alert: FedkgStepsLost
        # Three or more: `increase` extrapolates, and an ordinary restart loses one.
        expr: increase(fedkg_steps_total{outcome="lost"}[30m]) > 2.5
        labels: {severity: warning, side: coordinator, actor: admin}
        annotations:
          summary: Steps are being lost, and each one costs budget.
          runbook: docs/monitoring.md#fedkgstepslost

      - alert: FedkgLossDiverging
        # A released loss can double by noise alone, so the rise must also be more than noise explains.
        expr: |
          fedkg_job_loss_change > 5 * fedkg_job_loss_change_standard_error
          and fedkg_job_loss_change > 0.1 * fedkg_job_released_loss
          and ignoring (stage) dataset:fedkg_job_idle_seconds:recent
        labels: {severity: warning, side: coordinator, actor: admin}
        annotations:
          summary: "The loss of the stage {{ $labels.stage }} on {{ $labels.dataset }} is rising."
          runbook: docs/monitoring.md#fedkglossdiverging

      - alert: FedkgNoiseDrownsSignal
        expr: |
          fedkg_job_best_signal_to_noise_ratio < 0.5
          and fedkg_job_steps_done >= fedkg_job_steps_planned / 3
          and dataset:fedkg_job_idle_seconds:recent
        labels: {severity: warning, side: coordinator, actor: admin}
        annotations:
          summary: "No round of the job on {{ $labels.dataset }} has stood out from its noise."
          runbook: docs/monitoring.md#fedkgnoisedrownssignal

      - alert: FedkgBudgetNearlySpent
        expr: fedkg_member_affordable_jobs < 1
        for: 5m
        labels: {severity: warning, side: coordinator, actor: "operator of {{ $labels.silo }}"}
        annotations:
          summary: "{{ $labels.silo }} cannot pay for another job like the last on {{ $labels.dataset }}."
          runbook: docs/monitoring.md#fedkgbudgetnearlyspent

      - alert: FedkgCertificateExpiring
        expr: fedkg_member_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: {severity: warning, side: coordinator, actor: "operator of {{ $labels.silo }}"}
        annotations:
          summary: "The certificate of {{ $labels.silo }} has less than a week left."
          runbook: docs/monitoring.md#fedkgcertificateexpiring

      - alert: FedkgCertificateExpiring
        expr: fedkg_server_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: {severity: critical, side: coordinator, actor: admin}
        annotations:
          summary: The coordinator's certificate has less than a week left.
          runbook: docs/monitoring.md#fedkgcertificateexpiring

      - alert: FedkgAuthorityExpiring
        expr: fedkg_authority_expiry_timestamp_seconds - time() < 180 * 86400
        for: 10m
        labels: {severity: warning, side: coordinator, actor: admin}
        annotations:
          summary: The certificate authority has less than half a year left.
          runbook: docs/monitoring.md#fedkgauthorityexpiring
