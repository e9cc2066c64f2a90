# A whole federation on one machine, on synthetic data. It enrols its silos and trains by itself.
# One Prometheus sees all sides here. In real use, each silo's metrics stay inside its firewall.
name: fedkg

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-fedkg: &fedkg
  <<: *confined
  build: {context: ../.., dockerfile: deploy/Dockerfile, target: trial}
  init: true

x-silo: &silo
  <<: *fedkg
  entrypoint: [sh, /opt/trial/silo.sh]
  environment:
    FEDKG_METRICS: 0.0.0.0:9465
    OMP_NUM_THREADS: "1"
    SILOS: &silos old-town harbour university
    INVITATIONS: /mnt/invitations
    FINGERPRINTS: /mnt/fingerprints
  depends_on:
    admin: {condition: service_completed_successfully}
  networks: [inside]
  restart: unless-stopped
  stop_grace_period: 2m

services:
  coordinator:
    <<: *fedkg
    entrypoint: [sh, -c]
    command:
      - fedkg coordinator init --if-new --address coordinator:8443 --listen 0.0.0.0:8443 && exec fedkg coordinator run
    environment:
      FEDKG_METRICS: 0.0.0.0:9464
      OMP_NUM_THREADS: "1"
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/9464"]
      interval: 5s
      start_period: 2m
    volumes: ["coordinator:/var/lib/fedkg"]
    networks: [inside]
    restart: unless-stopped
    stop_grace_period: 30s

  admin:
    <<: *fedkg
    entrypoint: [sh, /opt/trial/admin.sh]
    environment:
      SILOS: *silos
      INVITATIONS: /mnt/invitations
    depends_on:
      coordinator: {condition: service_healthy}
    volumes: ["coordinator:/var/lib/fedkg", "invitations:/mnt/invitations"]
    # An admin in the coordinator's own folder dials it on loopback.
    network_mode: service:coordinator

  # Only silos mount the fingerprints, so the coordinator cannot make them trust anyone.
  old-town:
    <<: *silo
    command: [old-town]
    volumes: ["old-town:/var/lib/fedkg", "invitations:/mnt/invitations:ro", "fingerprints:/mnt/fingerprints"]
  harbour:
    <<: *silo
    command: [harbour]
    volumes: ["harbour:/var/lib/fedkg", "invitations:/mnt/invitations:ro", "fingerprints:/mnt/fingerprints"]
  university:
    <<: *silo
    command: [university]
    volumes: ["university:/var/lib/fedkg", "invitations:/mnt/invitations:ro", "fingerprints:/mnt/fingerprints"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v2.53.5
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    networks: [inside]
    restart: unless-stopped

  grafana:
    <<: *confined
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/training.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_FEEDBACK_LINKS_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/fedkg.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/fedkg.yml:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    networks: [inside, outside]
    restart: unless-stopped

networks:
  inside: {internal: true}
  outside:

volumes:
  coordinator:
  old-town:
  harbour:
  university:
  invitations:
  fingerprints:
  prometheus:
  grafana:
