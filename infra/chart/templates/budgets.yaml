{{- /* A RayCluster has no scale subresource, so a budget must give a whole number of pods. */}}
{{- $counts := dict "coordinator" .Values.coordinators.count "worker" (include "latefleet.workerCount" .) }}
{{- range $component, $count := $counts }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
spec:
  minAvailable: {{ sub $count 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "latefleet.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
{{- end }}
