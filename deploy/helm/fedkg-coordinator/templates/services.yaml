apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fedkg.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "fedkg.selector" . | nindent 4 }}
  ports:
    - {name: tls, port: {{ .Values.service.port }}, targetPort: grpc}
---
{{ include "fedkg.metricsService" . }}
