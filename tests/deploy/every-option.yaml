# Values that turn on every optional part of the chart.
run: [--data, /data/books, --out, books, --tokens, 1000000000]
tune: {rewards: ["/data/rewards.py:correct"], python: /opt/venv/bin/python, exportArgs: [--threads, 4]}
image: {repository: team/brood, tag: 20250101, pullSecrets: [pull]}
corpus: {claim: books, shared: true}
volume: {size: 1Ti, storageClass: fast}
cache: {persistentVolumeClaim: {claimName: cache}}
secret: own
tlsSecret: certificate
service: {type: NodePort, port: 443}
coordinator:
  nodeSelector: {pool: steady}
  tolerations: [{key: steady, operator: Exists}]
  annotations: {team: birds}
workers:
  count: 8
  args: [--connect-timeout, 1200]
  env: {NCCL_DEBUG: WARN}
  nodeSelector: {pool: spot}
  tolerations: [{key: spot, operator: Exists}]
  labels: {team: birds}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: gpu, operator: In, values: [h100]}]}]
decode:
  count: 2
  models: [/models/a b, chat=/models/c]
  claim: models
  nodeSelector: {pool: small}
  tolerations: [{key: small, operator: Exists}]
