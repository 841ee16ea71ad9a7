apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "latefleet.selector" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    {{- if .Values.service.http }}
    - {name: http, port: 8080}
    {{- end }}
---
# Its name gives each ready coordinator's address, for clients that balance their own calls.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-coordinators
spec:
  clusterIP: None
  selector:
    {{- include "latefleet.selector" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
{{- if .Values.networkPolicy }}
---
# Whoever can reach Ray can try to run code on it, so only the coordinators' own ports are open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  podSelector:
    matchLabels:
      {{- include "latefleet.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "latefleet.selector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  podSelector:
    matchLabels:
      {{- include "latefleet.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 8080}, {port: 9464}]
{{- end }}
