{{- $role := dict "top" . "role" "coordinator" -}}
{{- $health := dict "path" "/health" "port" "brood" "scheme" (empty .Values.tlsSecret | ternary "HTTP" "HTTPS") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "brood.name" . }}-coordinator
  labels: {{- include "brood.roleLabels" $role | nindent 4 }}
spec:
  replicas: 1
  # A rolling update would wait for ever: the old pod holds the volume and the run folder's lock.
  strategy: {type: Recreate}
  progressDeadlineSeconds: {{ add (int .Values.coordinator.startSeconds) 600 }}
  selector:
    matchLabels: {{- include "brood.roleLabels" $role | nindent 6 }}
  template:
    metadata:
      {{- include "brood.podMetadata" $role | nindent 6 }}
        brood/run: {{ include "brood.runId" . | quote }}
    spec:
      {{- include "brood.podSpec" $role | nindent 6 }}
      containers:
        - name: coordinator
          command: [brood, coordinator]
          workingDir: /runs
          args:
            - --out=/runs/run
            - --listen=0.0.0.0:7447
            - --advertise={{ include "brood.name" . }}:{{ int .Values.service.port }}
            - --start-timeout={{ int .Values.workers.startSeconds }}
            # A worker that starts after the run has ended must be told so, or it would hold its GPU and fail.
            - --keep-serving
            {{- if .Values.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- include "brood.rewardFlags" . | trim | nindent 12 }}
            {{- include "brood.words" .Values.run | trim | nindent 12 }}
          {{- include "brood.container" $role | nindent 10 }}
            - name: BROOD_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "brood.secret" . | quote }}, key: api-key}
            - name: BROOD_WORKERS
              valueFrom:
                configMapKeyRef: {name: {{ include "brood.name" . }}, key: workers}
            # For `brood status` under `kubectl exec`.
            {{- if .Values.tlsSecret }}
            - {name: BROOD_SERVER, value: "{{ include "brood.name" . }}:{{ int .Values.service.port }}"}
            - {name: BROOD_TLS_CA, value: /tls/ca.crt}
            {{- else }}
            - {name: BROOD_SERVER, value: "127.0.0.1:7447"}
            {{- end }}
          ports:
            - {name: brood, containerPort: 7447}
          startupProbe:
            httpGet: {{ toJson $health }}
            periodSeconds: 2
            failureThreshold: {{ div (int .Values.coordinator.startSeconds) 2 }}
          readinessProbe:
            httpGet: {{ toJson $health }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {{ toJson $health }}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: run, mountPath: /runs}
            - {name: corpus, mountPath: /data, readOnly: true}
            {{- include "brood.mounts" $role | nindent 12 }}
      volumes:
        - name: run
          persistentVolumeClaim: {claimName: {{ include "brood.claim" . | quote }}}
        {{- include "brood.corpusVolume" . | nindent 8 }}
        {{- include "brood.volumes" $role | nindent 8 }}
---
# The count is kept out of the coordinator's pod, so that scaling the workers does not restart it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "brood.name" . }}
  labels: {{- include "brood.labels" . | nindent 4 }}
data:
  workers: {{ mul (int .Values.workers.count) (include "brood.workersPerPod" . | int) | max 1 | quote }}
