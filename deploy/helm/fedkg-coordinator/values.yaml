image:
  repository: ""  # Required: where you pushed the image.
  tag: ""  # By default, the chart's appVersion.
  pullSecrets: []

# Both are read at the first start only. Later, edit coordinator.toml in the volume.
address: ""  # Required: HOST:PORT, where silos dial.
otherNames: []  # Further DNS names and IP addresses for the certificate.

# Whatever stands in front must pass TLS through, since both ends check certificates.
service:
  type: ClusterIP
  port: 8443
  annotations: {}

# Holds the certificate authority and the jobs. It outlives the release.
state:
  size: 10Gi
  storageClass: ""

threads: 2
resources:
  requests: {cpu: 500m, memory: 1Gi}
  limits: {cpu: "2", memory: 4Gi}
nodeSelector: {}
tolerations: []

# A ServiceMonitor and the alerts, for the Prometheus Operator.
monitoring:
  enabled: false
  labels: {}  # Those that your Prometheus selects by.

networkPolicy:
  enabled: true
  metricsFrom: []  # NetworkPolicy peers that may scrape. Empty: nobody.
