# For the Compose stack. The rules and dashboards rely on these job names, and on the label `silo`.
global:
  scrape_interval: 5s  # A small job takes about a minute.
  evaluation_interval: 5s

rule_files: [coordinator.rules.yml, silo.rules.yml]

scrape_configs:
  - job_name: fedkg-coordinator
    static_configs:
      - targets: ["coordinator:9464"]
  - job_name: fedkg-silo
    static_configs:
      - {targets: ["old-town:9465"], labels: {silo: old-town}}
      - {targets: ["harbour:9465"], labels: {silo: harbour}}
      - {targets: ["university:9465"], labels: {silo: university}}
