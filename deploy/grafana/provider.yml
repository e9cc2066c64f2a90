apiVersion: 1
providers:
  - name: fedkg
    folder: fedkg
    type: file
    options:
      path: /etc/grafana/dashboards
