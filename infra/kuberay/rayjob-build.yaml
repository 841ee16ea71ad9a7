# Builds an index on the cluster's workers. After a failure, run the job again to resume the build.
# Either path may be a URL such as s3://bucket/index, if every pod has the credentials.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: latefleet-build
spec:
  clusterSelector:
    ray.io/cluster: latefleet
  entrypoint: >-
    latefleet build /data/corpus.jsonl --index /data/index --ray-address auto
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
