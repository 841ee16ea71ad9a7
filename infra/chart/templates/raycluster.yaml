{{- $name := .Release.Name }}
{{- /* KubeRay ignores a cluster with other characters, and a CronJob's name is limited to 52. */}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,45}$" $name) }}
{{- fail "a release's name must be a letter and up to 45 more letters, digits and dashes" }}
{{- end }}
{{- $workers := int (include "latefleet.workerCount" .) }}
{{- $cpus := .Values.workers.cpusPerReplica | default .Values.workers.cpu }}
{{- $room := int (floor (divf .Values.workers.cpu $cpus)) }}
{{- if not $room }}
{{- fail "workers.cpusPerReplica is more than workers.cpu" }}
{{- end }}
{{- $most := ternary (max $workers .Values.workers.maxCount) $workers .Values.autoscaler.enabled }}
{{- if lt (mul $most $room) (mul .Values.initialLayout.shards .Values.initialLayout.replicas) }}
{{- fail "the replicas of initialLayout need more workers, or a lower workers.cpusPerReplica" }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ $name }}
  labels:
    {{- include "latefleet.selector" . | nindent 4 }}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  {{- if .Values.autoscaler.enabled }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int .Values.autoscaler.idleSeconds }}
    securityContext: {{ include "latefleet.unprivileged" . }}
  {{- end }}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      metadata:
        labels:
          {{- include "latefleet.selector" . | nindent 10 }}
          app.kubernetes.io/component: head
      spec:
        {{- include "latefleet.pod" (list $ .Values.head) | nindent 8 }}
        shareProcessNamespace: true  # Ray knows the processes of a node by their ids
        initContainers:
          # A sidecar, which the kubelet restarts whenever it ends.
          - name: controller
            restartPolicy: Always
            {{- include "latefleet.container" (list $ (dict "cpu" 1 "memory" "2Gi")) | nindent 12 }}
            command:
              - sh
              - -c
              - until [ -e /tmp/ray/ray_current_cluster ]; do sleep 1; done; exec "$@"
              - sh
            args:
              - latefleet
              - serve
              - {{ required "set `index` to the index's URL, or to its path on a volume" .Values.index | quote }}
              - --take-over
              - --name={{ $name }}
              - --ray-address=127.0.0.1:6379
              - --wait=3600
              - --shards={{ .Values.initialLayout.shards }}
              - --replicas={{ .Values.initialLayout.replicas }}
              - --shard-cpus={{ $cpus }}
              - --coordinator-resource=coordinator
              - --listen=0.0.0.0:50051
              - --health=0.0.0.0:50052
              - --metrics=0.0.0.0:9464
              - --allow-remote  # for the metrics, which take no token
              - --tokens-file=/secrets/tokens/tokens
              {{- if .Values.tls.enabled }}
              - --tls-cert=/secrets/tls/tls.crt
              - --tls-key=/secrets/tls/tls.key
              {{- end }}
              {{- if .Values.service.http }}
              - --http=0.0.0.0:8080
              {{- end }}
              {{- if .Values.workers.gpus }}
              - --device=cuda
              - --gpu-share={{ .Values.workers.gpuShare }}
              {{- else }}
              - --device=cpu
              {{- end }}
              {{- if .Values.fromDisk }}
              - --from-disk
              {{- end }}
              {{- range .Values.serveArgs }}
              - {{ quote . }}
              {{- end }}
            env:
              - {name: OMP_NUM_THREADS, value: {{ quote .Values.coordinators.cpu }}}  # for each encoder
              {{- include "latefleet.env" . | nindent 14 }}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
              {{- include "latefleet.secretMounts" . | nindent 14 }}
        containers:
          - name: ray
            {{- include "latefleet.container" (list $ .Values.head) | nindent 12 }}
            env:
              {{- if .Values.head.storage.enabled }}
              - {name: RAY_gcs_storage, value: rocksdb}
              - {name: RAY_gcs_storage_path, value: /var/lib/ray}
              {{- end }}
              {{- include "latefleet.env" . | nindent 14 }}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
              {{- if .Values.head.storage.enabled }}
              - {name: ray-state, mountPath: /var/lib/ray}
              {{- end }}
              {{- include "latefleet.mounts" . | indent 14 }}
            {{- include "latefleet.rayProbes" . | nindent 12 }}
            readinessProbe:
              {{- include "latefleet.rayIsUp" . | nindent 14 }}
        volumes:
          - {name: ray-logs, emptyDir: {}}  # KubeRay mounts the volume of this name in the autoscaler
          {{- if .Values.head.storage.enabled }}
          - name: ray-state
            persistentVolumeClaim: {claimName: {{ $name }}-ray-state}
          {{- end }}
          {{- include "latefleet.secretVolumes" . | nindent 10 }}
  workerGroupSpecs:
    - groupName: coordinator
      replicas: {{ .Values.coordinators.count }}
      minReplicas: {{ .Values.coordinators.count }}
      maxReplicas: {{ .Values.coordinators.count }}
      rayStartParams:
        num-cpus: "0"  # so that they get no replicas and no builds
        metrics-export-port: "8081"
        resources: |-
          '{"coordinator": 1}'
      template:
        {{- include "latefleet.workerPod" (list $ "coordinator" .Values.coordinators) | nindent 8 }}
    - groupName: worker
      replicas: {{ $workers }}
      minReplicas: {{ $workers }}
      maxReplicas: {{ $most }}
      rayStartParams: {}
      template:
        {{- include "latefleet.workerPod" (list $ "worker" .Values.workers) | nindent 8 }}
    {{- with .Values.build.gpuWorkers }}
    {{- if .maxCount }}
    - groupName: gpu-builder
      replicas: 0
      minReplicas: 0
      maxReplicas: {{ .maxCount }}
      rayStartParams: {}
      template:
        {{- include "latefleet.workerPod" (list $ "gpu-builder" .) | nindent 8 }}
    {{- end }}
    {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
{{- with .Values.head.storage }}
{{- if .enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-ray-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ .size }}}
  {{- with .className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
