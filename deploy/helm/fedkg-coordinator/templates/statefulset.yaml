apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fedkg.labels" . | nindent 4 }}
spec:
  {{- include "fedkg.statefulSet" . | nindent 2 }}
      initContainers:
        - name: init
          args:
            - coordinator
            - init
            - --if-new
            - {{ required "set address to the HOST:PORT that silos will dial" .Values.address | printf "--address=%s" | quote }}
            - --listen=0.0.0.0:8443
            {{- range .Values.otherNames }}
            - {{ printf "--also=%s" . | quote }}
            {{- end }}
          resources: {{ toJson .Values.resources }}
          {{- include "fedkg.container" . | nindent 10 }}
      containers:
        - name: coordinator
          args: [coordinator, run, "--metrics=0.0.0.0:9464"]
          ports:
            - {name: grpc, containerPort: 8443}
            - {name: metrics, containerPort: 9464}
          resources: {{ toJson .Values.resources }}
          {{- include "fedkg.probes" . | trim | nindent 10 }}
          {{- include "fedkg.container" . | nindent 10 }}
      volumes:
        - {name: tmp, emptyDir: {}}
