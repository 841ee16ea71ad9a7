# docs/kubernetes.md explains these values, and `latefleet plan` prints the sizes for a corpus.

# The index's URL, such as s3://bucket/index, or its path on one of `volumes`.
index: ""
# Applies until the index holds a saved layout. After that, use `latefleet scale`.
initialLayout:
  shards: 1
  replicas: 2
# Lets a shard be larger than its worker's memory.
fromDisk: false
# More flags for `latefleet serve`, such as [--log-requests].
serveArgs: []

# Left empty, they are latefleet:VERSION and latefleet:VERSION-cuda. Pods with GPUs run the second.
image: ""
gpuImage: ""
imagePullSecrets: []

# Every container gets these, so they are the place for the storage's credentials.
env: []
envFrom: []
volumes: []
volumeMounts: []
serviceAccountAnnotations: {}

# A Secret whose key `tokens` has ROLE:TOKEN on each line. Left empty, the chart makes one.
tokensSecret: ""
tls:
  enabled: true
  # A Secret of type kubernetes.io/tls. Left empty, the chart makes a self-signed certificate.
  secret: ""
  # The host names in that certificate, besides the Service's own. It is made only once, so to
  # change them, delete its Secret before `helm upgrade`.
  hosts: []

service:
  type: ClusterIP
  annotations: {}
  # Serves the JSON API and the console on port 8080 too.
  http: false

coordinators:
  count: 2
  # With latefleet.v1.Admin, coordinators keep getting calls while a shard has no replica.
  readinessService: latefleet.v1.Retrieval
  cpu: 4
  memory: 4Gi
  nodeSelector: {}
  tolerations: []

workers:
  # Left at 0, there is one for each replica of the initial layout.
  count: 0
  # The autoscaler adds workers up to this number, for builds and for new layouts.
  maxCount: 64
  # Left at 0, a replica takes a whole worker.
  cpusPerReplica: 0
  cpu: 8
  memory: 32Gi
  # Of its node's disk, where a worker caches its part of an index that is in a bucket.
  disk: 10Gi
  # With GPUs here, the shards search on them, and each replica takes `gpuShare` of one.
  gpus: 0
  gpuShare: 1
  nodeSelector: {}
  tolerations: []

head:
  cpu: 2
  memory: 8Gi
  nodeSelector: {}
  tolerations: []
  # Keeps Ray's state on a volume, so that searches go on while the head is replaced.
  storage:
    enabled: true
    size: 2Gi
    className: ""

autoscaler:
  enabled: true
  idleSeconds: 300

build:
  # The corpus and any other arguments of `latefleet build`. With none, there is no build job.
  args: []
  # Workers that exist only while a build with `--device cuda` needs them.
  gpuWorkers:
    maxCount: 0
    cpu: 8
    memory: 32Gi
    gpus: 1
    nodeSelector: {}
    tolerations: []

networkPolicy: true

monitoring:
  # A PodMonitor and the alert rules, for the Prometheus Operator.
  prometheus: false
  # The dashboard, as a ConfigMap that Grafana's sidecar finds.
  grafana: false
  labels: {}
