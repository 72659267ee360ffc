{{/* The Service's name, which starts every other. At 41 characters at most, it leaves room for the Job's ending. */}}
{{- define "brood.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "brood" $name) }}{{ $name = print "brood-" $name }}{{ end -}}
{{- if gt (len $name) 41 }}{{ $name = print (trunc 35 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end -}}

{{- define "brood.secret" -}}
{{ .Values.secret | default (include "brood.name" .) }}
{{- end -}}

{{- define "brood.claim" -}}
{{ .Values.volume.claim | default (print (include "brood.name" .) "-run") }}
{{- end -}}

{{/* Changes whenever the coordinator may be leading another run. */}}
{{- define "brood.runId" -}}
{{ list .Values.run .Values.coordinator.env .Values.volume.claim | toJson | sha256sum | trunc 10 }}
{{- end -}}

{{/* They hold no version, since selectors and a Job's pods cannot be changed. */}}
{{- define "brood.labels" -}}
app.kubernetes.io/name: brood
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}
