{{/* Checks that values.schema.json cannot express, or for which its error would not name the remedy. */}}
{{- define "slotwise.validateSettings" -}}
{{- $replacements := dict
  "admin" "ports.admin"
  "max-memory" "the container's memory limit (max-memory is three quarters of it)"
  "shutdown-delay" "shutdown.delaySeconds"
  "shutdown-timeout" "shutdown.timeoutSeconds"
  "scripts" "scriptsConfigMap"
  "state-dir" "stateVolume"
  "cluster-password" "secretFiles.cluster-password-file"
  "client-password" "secretFiles.client-password-file"
  "sentinel-password" "SLOTWISE_SENTINEL_PASSWORD in extraEnv, with a secretKeyRef" -}}
{{- range $name, $value := .Values.settings -}}
  {{- if hasKey $replacements $name -}}
    {{- fail (printf "settings.%s is not accepted: set %s instead" $name (get $replacements $name)) -}}
  {{- else if hasKey $.Values.secretFiles $name -}}
    {{- fail (printf "settings.%s and secretFiles.%s are both set: keep one" $name $name) -}}
  {{- else if and (has $name (list "cluster" "source")) (regexMatch "://[^/\"@]*:[^/\"]*@|[?&]password=" (toRawJson $value)) -}}
    {{- fail (printf "settings.%s contains a password, which the pod spec would expose: use secretFiles instead" $name) -}}
  {{- else if and (eq $name "listen") (regexMatch (printf `[",](0\.0\.0\.0|127\.0\.0\.1|\[::\])?:%d[",]` (int $.Values.ports.redis)) (toRawJson $value)) -}}
    {{- fail "settings.listen repeats ports.redis, on which the proxy listens already: list only additional addresses" -}}
  {{- end -}}
{{- end -}}
{{- $hasSeeds := .Values.settings.cluster -}}
{{- range .Values.extraEnv }}{{ $hasSeeds = or $hasSeeds (eq .name "SLOTWISE_CLUSTER") }}{{ end -}}
{{- if not $hasSeeds -}}
  {{- fail "settings.cluster is required: the host:port of one or more cluster nodes" -}}
{{- end -}}
{{- if eq (int .Values.ports.redis) (int .Values.ports.admin) -}}
  {{- fail "ports.redis and ports.admin must differ" -}}
{{- end -}}
{{- end }}

{{/*
Rejects a rolling update during which old and new pods would write to different keyspaces. Removing source is allowed,
because that is the last step of a migration.
*/}}
{{- define "slotwise.validateUpdate" -}}
{{- $deployment := lookup "apps/v1" "Deployment" .Release.Namespace (include "slotwise.fullname" .) -}}
{{- if and $deployment (ne .Values.updateStrategy "Recreate") -}}
  {{- range $name := list "namespace" "source" -}}
    {{- $prefix := printf "--%s=" $name -}}
    {{- $currentValue := "" -}}
    {{- range $deployment.spec.template.spec.containers -}}
      {{- range ternary .args (list) (eq .name "slotwise") -}}
        {{- if hasPrefix $prefix . }}{{ $currentValue = trimPrefix $prefix . | replace "$$" "$" }}{{ end -}}
      {{- end -}}
    {{- end -}}
    {{- $newValue := get $.Values.settings $name -}}
    {{- if and (ne $currentValue $newValue) (or $newValue (eq $name "namespace")) -}}
      {{- fail (printf "settings.%s changes from %q to %q, so two keyspaces would take writes during a rolling update: set updateStrategy to Recreate" $name $currentValue $newValue) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
