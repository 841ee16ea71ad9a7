apiVersion: v2
name: latefleet
description: Serves one latefleet index on a KubeRay cluster
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"  # for sidecar containers
