{{- if int .Values.decode.count -}}
{{- if not .Values.decode.models }}{{ fail "decode workers need a model; set decode.models" }}{{ end -}}
{{- $role := dict "top" . "role" "decode" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "brood.name" . }}-decode
  labels: {{- include "brood.roleLabels" $role | nindent 4 }}
spec:
  replicas: {{ int .Values.decode.count }}
  # There may be no spare GPU for a new pod until an old one has gone.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "brood.roleLabels" $role | nindent 6 }}
  template:
    metadata: {{- include "brood.podMetadata" $role | nindent 6 }}
    spec:
      {{- include "brood.podSpec" $role | nindent 6 }}
      containers:
        - name: worker
          command: [brood, worker]
          args:
            {{- include "brood.dial" . | nindent 12 }}
            {{- range .Values.decode.models }}
            - {{ include "brood.word" (print "--model=" .) }}
            {{- end }}
            {{- include "brood.words" .Values.decode.args | trim | nindent 12 }}
          {{- include "brood.container" $role | nindent 10 }}
          # A worker joins once its models are loaded, under a name that starts with its host's. Without this probe a
          # rollout would stop every old pod while the new ones load.
          readinessProbe:
            exec:
              command:
                - sh
                - -c
                - 'brood status "$@" | grep -q "^`uname -n`-"'
                - probe
                {{- include "brood.dial" . | replace "--coordinator=" "--server=" | nindent 16 }}
            periodSeconds: 10
            timeoutSeconds: 10
          volumeMounts:
            {{- if .Values.decode.claim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- include "brood.mounts" $role | nindent 12 }}
      volumes:
        {{- with .Values.decode.claim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- include "brood.volumes" $role | nindent 8 }}
{{- end }}
