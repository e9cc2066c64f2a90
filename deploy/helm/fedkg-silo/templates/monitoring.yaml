{{- if .Values.monitoring.enabled }}
{{ include "fedkg.monitoring" . }}
  endpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: fedkg-silo}
        - {targetLabel: silo, replacement: {{ quote .Release.Name }}}
    {{- if .Values.serve.enabled }}
    - port: http
      interval: 15s
      authorization:
        credentials: {name: {{ quote .Values.serve.tokenSecret }}, key: token}
      relabelings:
        - {targetLabel: job, replacement: fedkg-serve}
        - {targetLabel: silo, replacement: {{ quote .Release.Name }}}
    {{- end }}
{{- end }}
