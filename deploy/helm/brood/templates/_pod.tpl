{{/*
A user's word, as a YAML string that reaches the process unchanged. Kubernetes expands $(NAME) and turns $$ into $, and
Helm would print 1000000 as 1e+06.
*/}}
{{- define "brood.word" -}}
{{ kindIs "string" . | ternary . (toJson .) | replace "$" "$$" | toJson }}
{{- end -}}

{{- define "brood.words" -}}
{{- range . }}
- {{ include "brood.word" . }}
{{- end }}
{{- end -}}

{{/* The templates below take `top`, the chart's context, and `role`: coordinator, workers or decode. */}}
{{- define "brood.roleLabels" -}}
{{ include "brood.labels" .top }}
app.kubernetes.io/component: {{ .role }}
{{- end -}}

{{- define "brood.podMetadata" -}}
{{- $own := get .top.Values .role -}}
{{- with $own.annotations -}}
annotations: {{ toJson . }}
{{ end -}}
labels:
  {{- include "brood.roleLabels" . | nindent 2 }}
  {{- with $own.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{- define "brood.podSpec" -}}
{{- $values := .top.Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ int $values.graceSeconds }}
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- $placement := pick (get $values .role) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- range $field, $value := $placement }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* It ends inside `env`, for the role to add to. */}}
{{- define "brood.container" -}}
{{- $values := .top.Values -}}
{{- $own := get $values .role -}}
{{- $tag := $values.image.tag | default .top.Chart.AppVersion -}}
image: {{ print $values.image.repository ":" (kindIs "string" $tag | ternary $tag (toJson $tag)) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson $own.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  {{- $drain := sub (int $values.graceSeconds) 5 | max 1 | toString }}
  {{- $usual := dict "HOME" "/tmp" "BROOD_CACHE_DIR" "/cache" "HF_HOME" "/cache/huggingface" "BROOD_DRAIN_TIMEOUT" $drain }}
  {{- range $name, $value := mergeOverwrite $usual ($own.env | default dict) }}
  - name: {{ quote $name }}
    value: {{ include "brood.word" $value }}
  {{- end }}
  - name: BROOD_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "brood.secret" .top | quote }}, key: token}
{{- end -}}

{{/* The root file system is read-only, so these are all that a worker can write to. */}}
{{- define "brood.mounts" -}}
- {name: cache, mountPath: /cache}
- {name: tmp, mountPath: /tmp}
{{- if .top.Values.tlsSecret }}
- {name: tls, mountPath: /tls, readOnly: true}
{{- end }}
{{- end -}}

{{- define "brood.volumes" -}}
- name: cache
  {{- .top.Values.cache | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
- {name: tmp, emptyDir: {}}
{{- if .top.Values.tlsSecret }}
- name: tls
  secret:
    secretName: {{ quote .top.Values.tlsSecret }}
    {{- if ne .role "coordinator" }}
    items: [{key: ca.crt, path: ca.crt}]
    {{- end }}
{{- end }}
{{- end -}}

{{- define "brood.corpusVolume" -}}
{{- $claim := required "set corpus.claim to the PersistentVolumeClaim that holds the text" .Values.corpus.claim -}}
- name: corpus
  persistentVolumeClaim: {claimName: {{ quote $claim }}, readOnly: true}
{{- end -}}

{{/* The flags by which either kind of worker reaches the coordinator. */}}
{{- define "brood.dial" -}}
- --coordinator={{ include "brood.name" . }}:{{ int .Values.service.port }}
{{- if .Values.tlsSecret }}
- --tls-ca=/tls/ca.crt
{{- end }}
{{- end -}}

{{/* The training workers in a pod: one for each of its GPUs, or one if it has none. */}}
{{- define "brood.workersPerPod" -}}
{{ dig "limits" "nvidia.com/gpu" 1 (.Values.workers.resources | default dict) | int | max 1 }}
{{- end -}}
