{{ include "fedkg.metricsService" . }}
{{- if .Values.serve.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fedkg.labels" . | nindent 4 }}
spec:
  selector: {{- include "fedkg.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
