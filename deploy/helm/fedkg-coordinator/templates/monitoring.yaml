{{- if .Values.monitoring.enabled }}
{{ include "fedkg.monitoring" . }}
  endpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: fedkg-coordinator}
{{- end }}
