{{- /* An upgrade keeps the secrets that an earlier run of Helm made. */}}
{{- if not .Values.tokensSecret }}
{{- $name := print .Release.Name "-tokens" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $lines := list }}
  {{- range $role := list "read" "write" "admin" }}
  {{- $token := randAlphaNum 40 }}
  {{- $lines = append $lines (print $role ":" $token) }}
  {{ $role }}: {{ b64enc $token }}
  {{- end }}
  tokens: {{ join "\n" $lines | b64enc }}
  {{- end }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.secret) }}
{{- $name := print .Release.Name "-tls" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
type: kubernetes.io/tls
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $hosts := list "localhost" }}
  {{- range $service := list .Release.Name (print .Release.Name "-coordinators") }}
  {{- $host := print $service "." $.Release.Namespace }}
  {{- $hosts = concat $hosts (list $service $host (print $host ".svc") (print $host ".svc.cluster.local")) }}
  {{- end }}
  {{- $authority := genCA $name 3650 }}
  {{- $signed := genSignedCert .Release.Name nil (concat $hosts .Values.tls.hosts) 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $signed.Cert }}
  tls.key: {{ b64enc $signed.Key }}
  {{- end }}
{{- end }}
