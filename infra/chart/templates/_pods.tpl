{{/* The parts that the pods share. A template that needs a group takes (list $ GROUP). */}}

{{- define "latefleet.selector" -}}
app.kubernetes.io/name: latefleet
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "latefleet.pod" -}}
{{- $ := first . }}{{ $group := last . -}}
serviceAccountName: {{ $.Release.Name }}
restartPolicy: Never  # so a Ray node that ends gets a new pod, with or without the autoscaler
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
  sysctls:  # or one of Ray's processes could be given such a port first
    - {name: net.ipv4.ip_local_reserved_ports, value: "50051,50052,52365"}
imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
nodeSelector: {{ toJson $group.nodeSelector }}
{{- $gpu := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
tolerations: {{ toJson (ternary (append $group.tolerations $gpu) $group.tolerations (not (empty $group.gpus))) }}
{{- end }}

{{- define "latefleet.unprivileged" -}}
{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "latefleet.container" -}}
{{- $ := first . }}{{ $group := last . }}
{{- $limits := pick $group "cpu" "memory" }}
{{- if $group.gpus }}
{{- $_ := set $limits "nvidia.com/gpu" $group.gpus -}}
image: {{ $.Values.gpuImage | default (printf "latefleet:%s-cuda" $.Chart.AppVersion) | quote }}
{{- else -}}
image: {{ $.Values.image | default (printf "latefleet:%s" $.Chart.AppVersion) | quote }}
{{- end }}
securityContext: {{ include "latefleet.unprivileged" . }}
{{- $requests := deepCopy $limits }}
{{- if and $group.disk (contains "://" $.Values.index) }}
{{- $_ := set $requests "ephemeral-storage" $group.disk }}
{{- end }}
resources: {requests: {{ toJson $requests }}, limits: {{ toJson $limits }}}
envFrom: {{ toJson $.Values.envFrom }}
{{- end }}

{{- define "latefleet.env" -}}
- {name: RAY_AUTH_MODE, value: token}
- name: RAY_AUTH_TOKEN  # KubeRay makes this Secret
  valueFrom:
    secretKeyRef: {name: {{ .Release.Name }}, key: auth_token}
{{- /* In rayStartParams, a count of TPUs would make the autoscaler log errors. */}}
- {name: RAY_OVERRIDE_RESOURCES, value: '{"TPU": 0}'}
{{- /* Workers that are started ahead lack the actors' environment, so they would never be used. */}}
- {name: RAY_enable_worker_prestart, value: "0"}
- {name: RAY_prestart_worker_first_driver, value: "0"}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "latefleet.mounts" -}}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The controller reads the tokens and the certificate, and coordinators follow their changes. */}}
{{- define "latefleet.secretVolumes" -}}
- name: tokens
  secret: {secretName: {{ .Values.tokensSecret | default (print .Release.Name "-tokens") }}}
{{- if .Values.tls.enabled }}
- name: tls
  secret: {secretName: {{ .Values.tls.secret | default (print .Release.Name "-tls") }}}
{{- end }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "latefleet.secretMounts" -}}
- {name: tokens, mountPath: /secrets/tokens, readOnly: true}
{{- if .Values.tls.enabled }}
- {name: tls, mountPath: /secrets/tls, readOnly: true}
{{- end }}
{{- include "latefleet.mounts" . }}
{{- end }}

{{- define "latefleet.rayIsUp" -}}
httpGet: {path: /api/healthz, port: 52365}
timeoutSeconds: 5
periodSeconds: 2
{{- end }}

{{- define "latefleet.rayProbes" -}}
startupProbe:
  {{- include "latefleet.rayIsUp" . | nindent 2 }}
  failureThreshold: 150
livenessProbe:
  {{- include "latefleet.rayIsUp" . | nindent 2 }}
  failureThreshold: 60
{{- end }}

{{/* The pods of a worker group. It takes (list $ COMPONENT GROUP). */}}
{{- define "latefleet.workerPod" -}}
{{- $ := first . }}{{ $component := index . 1 }}{{ $group := last . -}}
metadata:
  labels:
    {{- include "latefleet.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
spec:
  {{- include "latefleet.pod" (list $ $group) | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 60
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "latefleet.selector" $ | nindent 10 }}
          app.kubernetes.io/component: {{ $component }}
  {{- if eq $component "coordinator" }}
  volumes:
    {{- include "latefleet.secretVolumes" $ | nindent 4 }}
  {{- else }}
  volumes: {{ toJson $.Values.volumes }}
  {{- end }}
  containers:
    - name: ray
      {{- include "latefleet.container" (list $ $group) | nindent 6 }}
      env:
        {{- /* A node waits this long for a new head. Moving the head's volume can take minutes. */}}
        - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "3600"}
        {{- include "latefleet.env" $ | nindent 8 }}
      {{- include "latefleet.rayProbes" $ | nindent 6 }}
      {{- if eq $component "coordinator" }}
      volumeMounts:
        {{- include "latefleet.secretMounts" $ | nindent 8 }}
      ports:
        - {name: grpc, containerPort: 50051}
        - {name: http, containerPort: 8080}
        - {name: metrics, containerPort: 8081}  # Ray's own
        - {name: lir-metrics, containerPort: 9464}
      readinessProbe:
        grpc: {port: 50052, service: {{ $group.readinessService | quote }}}
        timeoutSeconds: 2
        periodSeconds: 2
      lifecycle:
        preStop:
          exec:
            {{- /* The pause lets the Service stop sending new connections first. */}}
            command: [sh, -c, "sleep 5; latefleet stop {{ $.Release.Name }} --this-node"]
      {{- else }}
      volumeMounts: {{ toJson $.Values.volumeMounts }}
      readinessProbe:
        {{- include "latefleet.rayIsUp" $ | nindent 8 }}
      {{- end }}
{{- end }}

{{- define "latefleet.workerCount" -}}
{{ .Values.workers.count | default (mul .Values.initialLayout.shards .Values.initialLayout.replicas) }}
{{- end }}
