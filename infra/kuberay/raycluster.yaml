# A Ray cluster for latefleet. It needs these objects in its namespace:
#   claim latefleet-data      ReadWriteMany: corpora, indexes and the model cache
#   secret latefleet-ray      auth_token: Ray's own token
#   secret latefleet-tokens   tokens: ROLE:TOKEN on each line
#   secret latefleet-tls      of type kubernetes.io/tls, for the host name that clients use
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: latefleet
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: latefleet-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    # The head runs the controller and the coordinator. It offers Ray no CPUs, so it gets no shard.
    rayStartParams:
      num-cpus: "0"
      resources: '"{\"TPU\": 0}"'
    template:
      spec:
        securityContext: &security
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
        terminationGracePeriodSeconds: 60
        containers:
          - name: ray-head
            image: latefleet:0.3.0
            env: &environment
              - {name: HF_HOME, value: /data/models}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: search, containerPort: 50051}
              - {name: lir-metrics, containerPort: 9464}
            resources:
              requests: {cpu: "8", memory: 16Gi}
              limits: {cpu: "8", memory: 16Gi}
            # These probe Ray, not the search port. That port opens only once a job has started the service, and
            # that job needs this pod to be ready.
            readinessProbe:
              tcpSocket: {port: 8265}
              periodSeconds: 5
            livenessProbe:
              tcpSocket: {port: 6379}
              initialDelaySeconds: 60
              periodSeconds: 10
              failureThreshold: 6
            lifecycle:
              preStop:
                exec:
                  command: [latefleet, stop]
            volumeMounts:
              - {name: data, mountPath: /data}
              - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
              - {name: tls, mountPath: /secrets/tls, readOnly: true}
        volumes:
          - &data
            name: data
            persistentVolumeClaim: {claimName: latefleet-data}
          - name: tokens
            secret: {secretName: latefleet-tokens}
          - name: tls
            secret: {secretName: latefleet-tls}
  workerGroupSpecs:
    # Workers keep the probes that KubeRay adds, which check the raylet.
    - groupName: cpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 64
      rayStartParams: &worker
        resources: '"{\"TPU\": 0}"'
      template:
        spec:
          securityContext: *security
          topologySpreadConstraints: &spread
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: {ray.io/cluster: latefleet}
          containers:
            - name: ray-worker
              image: latefleet:0.3.0
              env: *environment
              resources:
                requests: {cpu: "8", memory: 64Gi}
                limits: {cpu: "8", memory: 64Gi}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
          volumes: [*data]
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: *worker
      template:
        spec:
          securityContext: *security
          topologySpreadConstraints: *spread
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: latefleet:0.3.0-cuda
              env: *environment
              resources:
                requests: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
              volumeMounts: *mounts
          volumes: [*data]
