apiVersion: v1
kind: Service
metadata:
  name: latefleet
spec:
  selector:
    ray.io/cluster: latefleet
    ray.io/node-type: head
  ports:
    - {name: search, port: 50051, appProtocol: grpc}
    - {name: lir-metrics, port: 9464}
---
# Anyone who can reach Ray can run code on it and read the secret that protects the shards, so only
# the search and metrics ports are open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: latefleet
spec:
  podSelector:
    matchLabels: {ray.io/cluster: latefleet}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 9464}]
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: latefleet}
    - ports: [{port: 8265}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: latefleet-job}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
