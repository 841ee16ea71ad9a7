{{- if .Values.build.args }}
# It never runs by itself: `kubectl create job --from` starts it, as often as needed.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .Release.Name }}-build
spec:
  suspend: true
  schedule: "@yearly"
  jobTemplate:
    spec:
      backoffLimit: 6  # each attempt follows the build if it still runs, and otherwise resumes it
      template:
        metadata:
          labels:
            {{- include "latefleet.selector" . | nindent 12 }}
            app.kubernetes.io/component: build
        spec:
          {{- include "latefleet.pod" (list $ .Values.head) | nindent 10 }}
          automountServiceAccountToken: false
          containers:
            - name: build
              {{- include "latefleet.container" (list $ (dict "cpu" 1 "memory" "1Gi")) | nindent 14 }}
              command:
                - latefleet
                - build
                - {{ print "--index=" .Values.index | quote }}
                - --submit=http://{{ .Release.Name }}-head-svc:8265
                {{- range .Values.build.args }}
                - {{ quote . }}
                {{- end }}
              env:
                {{- include "latefleet.env" . | nindent 16 }}
{{- end }}
