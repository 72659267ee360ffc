apiVersion: v1
kind: Service
metadata:
  name: {{ include "brood.name" . }}
  labels: {{- include "brood.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "brood.roleLabels" (dict "top" . "role" "coordinator") | nindent 4 }}
    # During an upgrade to a new run, the old coordinator must not tell the new workers that the run has ended.
    brood/run: {{ include "brood.runId" . | quote }}
  ports:
    - {name: brood, port: {{ int .Values.service.port }}, targetPort: brood}
