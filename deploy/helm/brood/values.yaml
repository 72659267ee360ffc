# The flags of `brood coordinator`, one word to an item. The corpus's claim is at /data and the run's volume at /runs.
# --out is /runs/run unless it is given here.
run: [--data, /data]

tune:
  # With any, the run tunes the --model in `run`. Each is a --reward for the coordinator and the workers: a URL, a function
  # in the image, or one under /data with corpus.shared.
  rewards: []
  # The interpreter that runs them, if not the image's python3.
  python: ""
  # One of the workers' pods ends by writing model/ into the run folder. The run's claim must then be ReadWriteMany.
  export: true
  # More flags of `brood export`, such as [--base, /cache/base].
  exportArgs: []

image:
  # Build it from the project's Dockerfile, and push it where the cluster can pull it.
  repository: brood
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

corpus:
  # Required: the PersistentVolumeClaim that holds the text.
  claim: ""
  # Mount it on the training workers too, so that they map a prepared corpus instead of fetching it. The claim must then
  # be ReadOnlyMany or ReadWriteMany.
  shared: false

# The run's volume, which `helm uninstall` leaves.
volume:
  # Use this claim instead of making one.
  claim: ""
  size: 20Gi
  # The cluster's default if empty.
  storageClass: ""

# The volume for corpora, compiled kernels and downloaded models, such as {persistentVolumeClaim: {claimName: NAME}}.
# Every pod mounts it. If empty, each pod has an emptyDir.
cache: {}

# A Secret with the keys `token` and `api-key`. If empty, the chart makes one and keeps it across upgrades.
secret: ""

# A Secret with `tls.crt`, `tls.key` and `ca.crt`, which turns TLS on. The certificate must name the Service.
tlsSecret: ""

service:
  type: ClusterIP
  port: 7447

# The time between SIGTERM and SIGKILL. Requests for text get all but 5 s of it to finish.
graceSeconds: 60

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# Each of the three roles also takes affinity, annotations, labels, priorityClassName and runtimeClassName.
coordinator:
  # The port opens once the corpus is built. A coordinator that takes longer than this is restarted.
  startSeconds: 3600
  # Variables, as NAME: VALUE.
  env: {}
  resources:
    requests: {cpu: 1, memory: 1Gi}
  nodeSelector: {}
  tolerations: []

workers:
  # Pods. Changing it disturbs neither the coordinator nor the workers that stay.
  count: 1
  # A new run starts after this long with the workers that came.
  startSeconds: 600
  # Failed and evicted pods, over the whole run, after which Kubernetes ends all workers.
  backoffLimit: 10000
  # The size of /dev/shm, which NCCL uses.
  sharedMemory: 1Gi
  # More flags of `brood worker`.
  args: []
  env: {}
  resources:
    # A pod has a worker for each of its GPUs, and each needs about this much. NCCL uses NVLink only within a pod.
    requests: {cpu: 1, memory: 2Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Workers that serve pretrained models, one GPU each. They stay when the run has ended.
decode:
  count: 0
  # Each is a MODEL or NAME=MODEL.
  models: []
  # A claim that holds models, mounted at /models.
  claim: ""
  # More flags of `brood worker`, such as [--dtype, int8]. Not --name: the readiness probe looks for the default.
  args: []
  env: {}
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
