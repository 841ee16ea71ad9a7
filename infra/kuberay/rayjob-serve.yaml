# Starts the service. The job ends once the service is ready, and the service keeps running.
# --allow-remote is needed because the metrics port has no authentication.
# To run the shards on the GPU worker group, add: --device cuda --gpu-share 0.45
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: latefleet-serve
spec:
  clusterSelector:
    ray.io/cluster: latefleet
  entrypoint: >-
    env OMP_NUM_THREADS=8 latefleet serve /data/index --detach --ray-address auto
    --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464 --allow-remote
    --tokens-file /secrets/tokens/tokens
    --tls-cert /secrets/tls/tls.crt --tls-key /secrets/tls/tls.key
    --shard-cpus 4 --wait 900
  submitterPodTemplate:
    metadata:
      labels: {app.kubernetes.io/name: latefleet-job}
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: latefleet:0.3.0
          env:
            - name: RAY_AUTH_MODE
              value: token
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: latefleet-ray, key: auth_token}
