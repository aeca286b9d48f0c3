{{- if eq .Values.mode "shared" -}}
# The admin port has no authentication, so this Service, which may be a load balancer, omits it.
apiVersion: v1
kind: Service
metadata:
  {{- include "slotwise.metadata" (dict "root" . "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "slotwise.selectorLabels" . | nindent 4 }}
  ports:
    - {name: redis, port: {{ int .Values.service.port }}, targetPort: redis}
    {{- if and (get .Values.settings "sentinel-master") (ne (int .Values.service.sentinelPort) (int .Values.service.port)) }}
    - {name: sentinel, port: {{ int .Values.service.sentinelPort }}, targetPort: redis}
    {{- end }}
{{- end }}
