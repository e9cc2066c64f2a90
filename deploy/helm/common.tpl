{{/* What the two charts share. Each links to this file. */}}

{{- define "fedkg.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fedkg.labels" -}}
{{ include "fedkg.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A StatefulSet's spec, up to its pod's containers. One replica, because the state has one writer. */}}
{{- define "fedkg.statefulSet" -}}
replicas: 1
# Otherwise an upgrade would wait for a pod that cannot start, and could never repair it.
podManagementPolicy: Parallel
serviceName: {{ .Release.Name }}-metrics
selector:
  matchLabels: {{- include "fedkg.selector" . | nindent 4 }}
volumeClaimTemplates:
  - metadata:
      name: state
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .Values.state.storageClass }}
      storageClassName: {{ . | quote }}
      {{- end }}
      resources:
        requests:
          storage: {{ .Values.state.size | quote }}
template:
  metadata:
    labels: {{- include "fedkg.labels" . | nindent 6 }}
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    terminationGracePeriodSeconds: 120
    imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
    nodeSelector: {{ toJson .Values.nodeSelector }}
    tolerations: {{ toJson .Values.tolerations }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 10001
      runAsGroup: 10001
      fsGroup: 10001
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile:
        type: RuntimeDefault
{{- end }}

{{/* What every container has. It ends in its mounts, so that a container can add more. */}}
{{- define "fedkg.container" -}}
image: {{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
env:
  - name: FEDKG_HOME
    value: /var/lib/fedkg
  # PyTorch would otherwise start a thread for each of the node's cores.
  - name: OMP_NUM_THREADS
    value: {{ .Values.threads | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
volumeMounts:
  - {name: state, mountPath: /var/lib/fedkg}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{/* The gRPC port demands a client certificate, so these ask the metrics port, which reads the store. */}}
{{- define "fedkg.probes" -}}
{{- range $probe, $failures := dict "startupProbe" 90 "livenessProbe" 18 "readinessProbe" 6 }}
{{ $probe }}:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: {{ $failures }}
{{- end }}
{{- end }}

{{/* Apart from any other Service, so that a load balancer never exposes metrics. */}}
{{- define "fedkg.metricsService" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "fedkg.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "fedkg.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
{{- end }}

{{/* The alerts, and a ServiceMonitor up to its endpoints. */}}
{{- define "fedkg.monitoring" -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "fedkg.labels" . | fromYaml | merge (dict) .Values.monitoring.labels | toJson }}
spec: {{- .Files.Get "rules.yml" | fromYaml | toYaml | nindent 2 }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "fedkg.labels" . | fromYaml | merge (dict) .Values.monitoring.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "fedkg.selector" . | nindent 6 }}
{{- end }}

{{/* A NetworkPolicy, up to its rules. */}}
{{- define "fedkg.networkPolicy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fedkg.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "fedkg.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
{{- end }}
