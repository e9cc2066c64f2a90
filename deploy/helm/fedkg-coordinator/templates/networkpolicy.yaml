{{- if .Values.networkPolicy.enabled }}
{{ include "fedkg.networkPolicy" . }}
  # The coordinator dials nobody.
  egress: []
  ingress:
    - ports: [{port: grpc}]
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports: [{port: metrics}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
