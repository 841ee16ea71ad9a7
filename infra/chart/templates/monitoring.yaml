{{- if .Values.monitoring.prometheus }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  jobLabel: app.kubernetes.io/name  # the rules expect the job `latefleet`
  selector:
    matchLabels:
      {{- include "latefleet.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  podMetricsEndpoints:
    - port: lir-metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafana }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") .Values.monitoring.labels) }}
data:
  latefleet.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
