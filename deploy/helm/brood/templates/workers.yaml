{{- define "brood.workerPod" -}}
{{- $role := dict "top" . "role" "workers" -}}
metadata:
  {{- include "brood.podMetadata" $role | nindent 2 }}
    brood/run: {{ include "brood.runId" . | quote }}
spec:
  restartPolicy: Never
  {{- include "brood.podSpec" $role | nindent 2 }}
  containers:
    - name: worker
      command: [brood, worker]
      args:
        {{- include "brood.rewardFlags" . | trim | nindent 8 }}
        {{- include "brood.dial" . | nindent 8 }}
        {{- if gt (include "brood.workersPerPod" . | int) 1 }}
        - --gpus={{ include "brood.workersPerPod" . }}
        {{- end }}
        {{- include "brood.words" .Values.workers.args | trim | nindent 8 }}
      {{- include "brood.container" $role | nindent 6 }}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        {{- if .Values.corpus.shared }}
        - {name: corpus, mountPath: /data, readOnly: true}
        {{- end }}
        {{- include "brood.mounts" $role | nindent 8 }}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.workers.sharedMemory }}}
    {{- if .Values.corpus.shared }}
    {{- include "brood.corpusVolume" . | nindent 4 }}
    {{- end }}
    {{- include "brood.volumes" $role | nindent 4 }}
{{- end -}}

{{- $pod := include "brood.workerPod" . -}}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod cannot be changed, and a Job that is complete stays so. Another pod or run therefore gets another Job.
  name: {{ include "brood.name" . }}-workers-{{ sha256sum $pod | trunc 8 }}
  labels: {{- include "brood.roleLabels" (dict "top" . "role" "workers") | nindent 4 }}
spec:
  # Without `completions`, failed pods are replaced until one exits 0, which a worker does only at the run's end.
  # The pod that exports a tuned model is one of the count.
  parallelism: {{ sub (int .Values.workers.count) (empty (include "brood.exports" .) | ternary 0 1) | max 0 }}
  backoffLimit: {{ int .Values.workers.backoffLimit }}
  template: {{- $pod | nindent 4 }}
