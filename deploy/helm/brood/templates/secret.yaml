{{- if not .Values.secret -}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "brood.name" .)).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "brood.name" . }}
  labels: {{- include "brood.labels" . | nindent 4 }}
data:
  {{- range list "token" "api-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
