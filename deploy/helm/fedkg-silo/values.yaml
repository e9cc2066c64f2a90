image:
  repository: ""  # Required: where you pushed the image.
  tag: ""  # By default, the chart's appVersion.
  pullSecrets: []

# Required: a Secret with the key `invitation`. You may delete it once the silo has joined.
invitationSecret: ""

data:
  claim: ""  # Required: the PersistentVolumeClaim with the silo's table. It is mounted read-only.
  file: ""  # Required: the table's path in it.
  options: []  # More for `silo join`, as in [--task=poi, --column=user_id=customer].

# The first policy, as in {epsilon_total: 8}. Later, edit policy.toml in the volume.
policy: {}

# NAME=FINGERPRINT of each other silo, as its operator gave it to you.
# Taking one out withdraws nothing: also run `fedkg silo trust --remove`.
trust: []

# Holds the ledger and the keys. It outlives the release. Back it up with `fedkg silo backup`.
state:
  size: 10Gi
  storageClass: ""

threads: 2
resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {cpu: "2", memory: 8Gi}
nodeSelector: {}
tolerations: []

# Processes in the agent's pod that share out its users. Each has `threads` threads, reads
# the whole table, and takes a GPU if there is one.
ranks: 1
gpu:
  count: 0
  resource: nvidia.com/gpu

# The personal model over HTTP, in a second container.
serve:
  enabled: false
  tokenSecret: ""  # Required if enabled: a Secret with the key `token`, of 16 characters or more.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {cpu: "2", memory: 4Gi}

# A ServiceMonitor and the alerts, for a Prometheus Operator inside the silo's firewall.
monitoring:
  enabled: false
  labels: {}  # Those that your Prometheus selects by.

networkPolicy:
  enabled: true
  coordinatorPort: 8443  # Or the proxy's.
  coordinator: []  # NetworkPolicy peers, as in [{ipBlock: {cidr: 192.0.2.7/32}}]. Empty: that port anywhere.
  dns:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
  metricsFrom: []  # Peers that may scrape. Empty: nobody.
  serveFrom: []  # Peers that may ask the model, or scrape its latency. Empty: nobody.
