{{- if .Values.networkPolicy.enabled }}
{{ include "fedkg.networkPolicy" . }}
  {{- with .Values.networkPolicy }}
  egress:
    - ports: [{port: {{ .coordinatorPort }}}]
      to: {{ toJson .coordinator }}
    {{- with .dns }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
      to: {{ toJson . }}
    {{- end }}
  {{- if or .metricsFrom .serveFrom }}
  # A rule with no peers would admit everyone, so it is left out.
  ingress:
    {{- with .metricsFrom }}
    - ports: [{port: metrics}]
      from: {{ toJson . }}
    {{- end }}
    {{- with .serveFrom }}
    - ports: [{port: http}]
      from: {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
