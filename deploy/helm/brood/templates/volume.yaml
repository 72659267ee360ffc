{{- if not .Values.volume.claim -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "brood.claim" . }}
  labels: {{- include "brood.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ empty (include "brood.exports" .) | ternary "ReadWriteOnce" "ReadWriteMany" }}]
  {{- with .Values.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.volume.size }}}
{{- end }}
