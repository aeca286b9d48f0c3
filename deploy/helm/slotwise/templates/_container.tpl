{{/*
The proxy's container and volumes, for both modes. Settings are arguments rather than a ConfigMap, so that a change
rolls the pods, and a container that restarts during a rollout keeps the settings of its own revision.
*/}}

{{- define "slotwise.args" -}}
{{- include "slotwise.validateSettings" . -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
- serve
- --listen={{ if $isSidecar }}127.0.0.1{{ end }}:{{ int .Values.ports.redis }}
{{- /* The kubelet probes the pod's address, so this cannot be a loopback address. */}}
- --admin=:{{ int .Values.ports.admin }}
- --shutdown-timeout={{ int .Values.shutdown.timeoutSeconds }}s
{{- if not $isSidecar }}
- --shutdown-delay={{ int .Values.shutdown.delaySeconds }}s
{{- end }}
{{- $hasWorkers := .Values.settings.workers }}
{{- range .Values.extraEnv }}{{ $hasWorkers = or $hasWorkers (eq .name "SLOTWISE_WORKERS") }}{{ end }}
{{- if not $hasWorkers }}
- --workers={{ ternary .Values.sidecar.workers .Values.workers $isSidecar | int }}
{{- end }}
{{- if .Values.scriptsConfigMap }}
- --scripts=/etc/slotwise/scripts
{{- end }}
{{- if .Values.stateVolume }}
- --state-dir=/var/lib/slotwise
{{- end }}
{{- range $name, $_ := .Values.secretFiles }}
- --{{ $name }}=/run/secrets/slotwise/{{ $name }}
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- range $item := ternary $value (list $value) (kindIs "slice" $value) }}
{{- /* toJson prints a large number without an exponent. The kubelet expands $(NAME), and reduces $$ to $. */}}
{{- $text := ternary (toString $item) (toJson $item) (kindIs "string" $item) }}
- {{ printf "--%s=%s" $name $text | replace "$" "$$" | toRawJson }}
{{- end }}
{{- end }}
{{- end }}

{{- define "slotwise.image" -}}
{{- required "image.repository is required: there is no public image, so build the Dockerfile and push it to your registry" .Values.image.repository -}}
{{- if not (or .Values.image.tag .Values.image.digest) }}{{ fail "image.tag or image.digest is required" }}{{ end -}}
{{- with .Values.image.tag }}:{{ . }}{{ end -}}
{{- with .Values.image.digest }}@{{ . }}{{ end -}}
{{- end }}

{{/* An item of containers or initContainers. */}}
{{- define "slotwise.container" -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
- name: slotwise
  image: {{ include "slotwise.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args:
    {{- include "slotwise.args" . | nindent 4 }}
  {{- with .Values.extraEnv }}
  env: {{ toJson . }}
  {{- end }}
  ports:
    - {name: slotwise-admin, containerPort: {{ int .Values.ports.admin }}}
    {{- if not $isSidecar }}
    - {name: redis, containerPort: {{ int .Values.ports.redis }}}
    {{- end }}
  {{- if $isSidecar }}
  restartPolicy: Always
  {{- /* There is no readiness probe, because a cluster outage would remove every application pod from its Service. */}}
  startupProbe:
    httpGet: {path: /readyz, port: slotwise-admin}
    periodSeconds: 1
    failureThreshold: {{ int .Values.sidecar.startupTimeoutSeconds }}
  {{- else }}
  readinessProbe:
    httpGet: {path: /readyz, port: slotwise-admin}
    periodSeconds: 5
    timeoutSeconds: 3
  {{- end }}
  livenessProbe:
    httpGet: {path: /healthz, port: slotwise-admin}
    timeoutSeconds: 5
  resources: {{ ternary .Values.sidecar.resources .Values.resources $isSidecar | toJson }}
  securityContext: {{ toJson .Values.securityContext }}
  {{- /* Shows the error about an invalid setting in the pod's status. */}}
  terminationMessagePolicy: FallbackToLogsOnError
  {{- if or (include "slotwise.volumes" .) .Values.extraVolumeMounts }}
  volumeMounts:
    {{- /* subPath would keep Secret updates from reaching the running proxy. */}}
    {{- if .Values.secretFiles }}
    - {name: slotwise-secrets, mountPath: /run/secrets/slotwise, readOnly: true}
    {{- end }}
    {{- if .Values.scriptsConfigMap }}
    - {name: slotwise-scripts, mountPath: /etc/slotwise/scripts, readOnly: true}
    {{- end }}
    {{- if .Values.stateVolume }}
    - {name: slotwise-state, mountPath: /var/lib/slotwise}
    {{- end }}
    {{- range .Values.extraVolumeMounts }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Items of a pod's volumes. The result is empty if the proxy needs none. */}}
{{- define "slotwise.volumes" -}}
{{- $defaultKeys := dict "file" "password" "ca" "ca.crt" "cert" "tls.crt" "key" "tls.key" -}}
{{- with .Values.secretFiles }}
- name: slotwise-secrets
  projected:
    sources:
      {{- range $setting, $secret := . }}
      - secret:
          name: {{ $secret.name | quote }}
          items:
            - key: {{ $secret.key | default (splitList "-" $setting | last | get $defaultKeys) | quote }}
              path: {{ $setting }}
      {{- end }}
{{- end }}
{{- with .Values.scriptsConfigMap }}
- name: slotwise-scripts
  configMap: {name: {{ quote . }}}
{{- end }}
{{- with .Values.stateVolume }}
- {{ merge (dict "name" "slotwise-state") . | toJson }}
{{- end }}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* An item of a parent chart's initContainers. The context is .Subcharts.slotwise. */}}
{{- define "slotwise.sidecar" -}}
{{- if ne (toString (.Values | default dict).mode) "sidecar" -}}
  {{- fail "slotwise.sidecar requires the context .Subcharts.slotwise, and the value slotwise.mode set to sidecar" -}}
{{- else -}}
  {{- include "slotwise.container" . -}}
{{- end -}}
{{- end }}
