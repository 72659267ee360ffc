{{- if include "brood.exports" . -}}
{{- /*
One of the workers' pods, with the run's volume. Its worker runs as an init container, which exits 0 only at the run's
end. So the export has a GPU and the base at hand, and nothing waits idle for it.
*/ -}}
{{- $role := dict "top" . "role" "export" -}}
{{- $pod := include "brood.workerPod" . | fromYaml -}}
{{- $out := include "brood.out" . -}}
{{- $words := concat (list (print "--model=" $out) (print "--out=" $out "/model")) .Values.tune.exportArgs -}}
{{- $export := first $pod.spec.containers | deepCopy -}}
{{- $_ := set $export "name" "export" -}}
{{- $_ = set $export "command" (list "brood" "export") -}}
{{- $_ = set $export "args" (include "brood.words" $words | fromYamlArray) -}}
{{- $_ = set $export "workingDir" "/runs" -}}
{{- $_ = set $export "volumeMounts" (append $export.volumeMounts (dict "name" "run" "mountPath" "/runs")) -}}
{{- $claim := dict "name" "run" "persistentVolumeClaim" (dict "claimName" (include "brood.claim" .)) -}}
{{- $_ = set $pod.spec "volumes" (append $pod.spec.volumes $claim) -}}
{{- $_ = set $pod.spec "initContainers" $pod.spec.containers -}}
{{- $_ = set $pod.spec "containers" (list $export) -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "brood.name" . }}-export-{{ toJson $pod | sha256sum | trunc 8 }}
  labels: {{- include "brood.roleLabels" $role | nindent 4 }}
spec:
  completions: 1
  parallelism: {{ min 1 (int .Values.workers.count) }}
  backoffLimit: {{ int .Values.workers.backoffLimit }}
  template: {{ toJson $pod }}
{{- end }}
