{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource .Values.gpu.count)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fedkg.labels" . | nindent 4 }}
spec:
  {{- include "fedkg.statefulSet" . | nindent 2 }}
      initContainers:
        - name: join
          args:
            - silo
            - join
            - /mnt/invitation/invitation
            - --if-new
            - {{ required "set data.file to the table's path in its claim" .Values.data.file | printf "--data=/mnt/data/%s" | quote }}
            {{- range .Values.data.options }}
            - {{ quote . }}
            {{- end }}
            {{- range $name, $value := .Values.policy }}
            - {{ printf "--policy=%s=%s" $name (ternary $value (toJson $value) (kindIs "string" $value)) | quote }}
            {{- end }}
          resources: {{ toJson .Values.resources }}
          {{- include "fedkg.container" . | nindent 10 }}
            - {name: data, mountPath: /mnt/data, readOnly: true}
            - {name: invitation, mountPath: /mnt/invitation, readOnly: true}
        {{- if .Values.trust }}
        - name: trust
          args: {{ concat (list "silo" "trust") .Values.trust | toJson }}
          resources: {{ toJson .Values.resources }}
          {{- include "fedkg.container" . | nindent 10 }}
        {{- end }}
      containers:
        - name: agent
          args: [silo, run, "--metrics=0.0.0.0:9465", "--ranks={{ .Values.ranks }}"]
          ports:
            - {name: metrics, containerPort: 9465}
          resources: {{ toJson $resources }}
          {{- include "fedkg.probes" . | trim | nindent 10 }}
          {{- include "fedkg.container" . | nindent 10 }}
            - {name: data, mountPath: /mnt/data, readOnly: true}
        {{- if .Values.serve.enabled }}
        - name: serve
          args: [silo, serve, "--listen=0.0.0.0:8080", --token-file=/mnt/token/token]
          ports:
            - {name: http, containerPort: 8080}
          resources: {{ toJson .Values.serve.resources }}
          # Not /health: it fails until there is a model, and a pod that is not ready is never upgraded.
          readinessProbe:
            tcpSocket: {port: http}
          {{- include "fedkg.container" . | nindent 10 }}
            - {name: data, mountPath: /mnt/data, readOnly: true}
            - {name: token, mountPath: /mnt/token, readOnly: true}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: data
          persistentVolumeClaim:
            claimName: {{ required "set data.claim to the claim that holds the silo's table" .Values.data.claim | quote }}
            readOnly: true
        - name: invitation
          secret:
            secretName: {{ required "set invitationSecret to the Secret that holds the invitation" .Values.invitationSecret | quote }}
            optional: true
        {{- if .Values.serve.enabled }}
        - name: token
          secret:
            secretName: {{ required "set serve.tokenSecret to the Secret that holds the token" .Values.serve.tokenSecret | quote }}
        {{- end }}
