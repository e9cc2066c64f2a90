# For the Prometheus inside a silo's firewall. Send these alerts to nobody outside it.
groups:
  - name: fedkg-silo
    rules:
      - record: instance:fedkg_silo:up
        expr: up{job=~"fedkg-silo|fedkg-serve"}

      - alert: FedkgSiloProcessDown
        expr: instance:fedkg_silo:up == 0
        for: 2m
        labels: &own {severity: warning, side: silo, actor: "operator of {{ $labels.silo }}"}
        annotations:
          summary: "{{ $labels.job }} does not answer at {{ $labels.silo }}."
          runbook: docs/monitoring.md#fedkgsiloprocessdown

      - alert: FedkgSiloCutOff
        expr: fedkg_silo_connected == 0
        for: 5m
        labels: *own
        annotations:
          summary: "{{ $labels.silo }} runs, but cannot reach the coordinator."
          runbook: docs/monitoring.md#fedkgsilocutoff

      - alert: FedkgCoordinatorMoving
        expr: fedkg_silo_move_awaiting_approval == 1
        for: 10m
        labels: *own
        annotations:
          summary: "The coordinator has announced an address that {{ $labels.silo }} has not approved."
          runbook: docs/monitoring.md#fedkgcoordinatormoving

      - alert: FedkgBudgetNearlySpent
        expr: fedkg_silo_units_able_to_pay < 0.2 * fedkg_silo_units
        for: 5m
        labels: *own
        annotations:
          summary: "At {{ $labels.silo }}, under a fifth of {{ $labels.dataset }} can pay for another job."
          runbook: docs/monitoring.md#fedkgbudgetnearlyspent

      - alert: FedkgSiloRestored
        expr: time() - fedkg_silo_record_charged_timestamp_seconds < 86400
        labels: *own
        annotations:
          summary: "Peers showed that {{ $labels.silo }} was restored or copied."
          runbook: docs/monitoring.md#fedkgsilorestored

      - alert: FedkgCertificateExpiring
        expr: fedkg_silo_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: *own
        annotations:
          summary: "The certificate of {{ $labels.silo }} has less than a week left."
          runbook: docs/monitoring.md#fedkgcertificateexpiring

      - alert: FedkgModelStale
        expr: time() - fedkg_silo_model_created_timestamp_seconds > 14 * 86400
        for: 10m
        labels: *own
        annotations:
          summary: "The model of {{ $labels.silo }} for {{ $labels.dataset }} is over two weeks old."
          runbook: docs/monitoring.md#fedkgmodelstale

      - alert: FedkgRefitFailed
        expr: increase(fedkg_silo_refit_failures_total[1h]) > 0
        labels: *own
        annotations:
          summary: "{{ $labels.silo }} could not fit its personal model."
          runbook: docs/monitoring.md#fedkgrefitfailed

      # The agent and a server both export the next two, since either may run alone.
      - alert: FedkgDataRejected
        expr: max by (silo, dataset) (fedkg_silo_data_rejected) == 1
        for: 1m
        labels: *own
        annotations:
          summary: "The file of {{ $labels.silo }} for {{ $labels.dataset }} is missing, unreadable or has collapsed."
          runbook: docs/monitoring.md#fedkgdatarejected

      - alert: FedkgErasureOverdue
        expr: max by (silo, dataset) (fedkg_silo_erasure_wait_seconds) > 6 * 3600
        labels: *own
        annotations:
          summary: "An erasure at {{ $labels.silo }} has waited over six hours for a refit of {{ $labels.dataset }}."
          runbook: docs/monitoring.md#fedkgerasureoverdue

      - alert: FedkgSwapFailing
        expr: fedkg_serve_swap_failing == 1
        for: 5m
        labels: *own
        annotations:
          summary: "The server of {{ $labels.silo }} cannot load the new {{ $labels.part }} for {{ $labels.dataset }}."
          runbook: docs/monitoring.md#fedkgswapfailing
