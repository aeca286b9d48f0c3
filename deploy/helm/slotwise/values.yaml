# docs/deployment.md has examples.

# shared: a Deployment, a Service and a PodDisruptionBudget.
# sidecar: no workload. The parent chart includes the template "slotwise.sidecar" in its own pods.
mode: shared

# Replaces the name of the objects, which is derived from the release name.
fullnameOverride: ""

# There is no public image: build the Dockerfile and push it to your registry.
image:
  # Required.
  repository: ""
  # A tag, a digest or both are required.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent

# Settings of `slotwise serve`, by their names in docs/configuration.md. A list repeats the flag.
settings:
  # Seed nodes. Required, unless extraEnv sets SLOTWISE_CLUSTER.
  cluster: []

# Settings that name a file, each read from an existing Secret. For example:
#   cluster-password-file: {name: redis-control-user, key: password}
# The default key is password, ca.crt, tls.crt or tls.key, according to the setting.
secretFiles: {}

ports:
  redis: 6379
  admin: 9090

shutdown:
  # Time to keep accepting clients while the Service stops routing to the pod. A sidecar has no delay.
  delaySeconds: 5
  # Time for commands in flight to finish.
  timeoutSeconds: 20

# Existing ConfigMap of .lua files to load at start-up.
scriptsConfigMap: ""
# Volume source for the state directory, such as `emptyDir: {}`. By default, the proxy writes no file.
stateVolume: {}

extraEnv: []
extraVolumes: []
extraVolumeMounts: []

securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

# Only for mode: sidecar. settings.workers, or SLOTWISE_WORKERS in extraEnv, overrides workers.
sidecar:
  workers: 1
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 256Mi}
  # Time to wait for a usable cluster before the kubelet restarts the sidecar.
  startupTimeoutSeconds: 300

# Only for mode: shared, up to the monitoring values. workers is overridden as for a sidecar.
workers: 2
# null leaves the count to an autoscaler.
replicaCount: 2
# The memory limit is required, and max-memory is three quarters of it. The memory request defaults to the limit.
# A CPU limit below 1 needs a lower CPU request too.
resources:
  requests: {cpu: "1"}
  limits: {memory: 1Gi}
# RollingUpdate or Recreate. A change of settings.namespace, or a new settings.source, requires Recreate.
updateStrategy: RollingUpdate
service:
  type: ClusterIP
  port: 6379
  # Exposed if settings.sentinel-master is set.
  sentinelPort: 26379
  annotations: {}
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
podLabels: {}
podAnnotations: {}
podSecurityContext:
  fsGroup: 65532
imagePullSecrets: []
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []

# Monitoring. The first three need the Prometheus Operator. Enable at most one of the two monitors.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
# The rules cover every proxy that a Prometheus scrapes, so enable them in one release only.
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
