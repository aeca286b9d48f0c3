//go:build deploy

package deploy

import (
	"crypto/sha1"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const (
	chartDirectory  = deployDirectory + "/helm/slotwise"
	controlPassword = "control-password"
	// requiredValues is the argument of --set without which the chart does not render.
	requiredValues = "image.repository=registry.example.com/slotwise,image.tag=v1,settings.cluster=127.0.0.1:7000"
)

func TestKubernetes(t *testing.T) {
	t.Parallel()
	server := startAPIServer(t)
	server.installMonitoringCRDs(t)
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes("ACL", "SETUSER", "slotwise", "on", ">"+controlPassword, "~*", "&*", "+@all")
	for name, run := range map[string]func(*testing.T, *namespace, *harness.Cluster){
		"manifests":           testManifests,
		"install and upgrade": testInstallAndUpgrade,
		"all options":         testAllOptions,
		"sidecar":             testSidecar,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := server.createNamespace(t)
			n.createDataObject("Secret", "slotwise", map[string]string{"password": controlPassword})
			run(t, n, cluster)
		})
	}
}

func testManifests(t *testing.T, n *namespace, cluster *harness.Cluster) {
	for file, deploymentName := range map[string]string{"shared.yaml": "slotwise", "sidecar.yaml": "application"} {
		manifest := strings.ReplaceAll(readFile(t, deployDirectory+"/kubernetes/"+file), "redis-cluster:6379", cluster.Seeds())
		require.ErrorContains(t, n.createObjects(strings.Replace(manifest, "livenessProbe", "livenesProbe", 1)), "unknown field")
		require.NoError(t, n.createObjects(manifest))
		running := n.startProxyContainer(n.mustCreatePod(deploymentName))
		harness.Dial(t, running.address).MustDo("MSET", "a", "1", "b", "2")
	}
}

// selectorSpec is a Service, or an object with a label selector.
type selectorSpec[Selector any] struct{ Spec struct{ Selector Selector } }

func requireServiceSelects(n *namespace, name string, labels map[string]string) {
	n.t.Helper()
	selector := getObject[selectorSpec[map[string]string]](n, "v1", "Service", name).Spec.Selector
	require.NotEmpty(n.t, selector)
	require.Subset(n.t, labels, selector)
}

func requireObjectSelects(n *namespace, apiVersion, kind, name string, labels map[string]string) {
	n.t.Helper()
	selector := getObject[selectorSpec[struct{ MatchLabels map[string]string }]](n, apiVersion, kind, name).Spec.Selector.MatchLabels
	require.NotEmpty(n.t, selector)
	require.Subset(n.t, labels, selector)
}

func testInstallAndUpgrade(t *testing.T, n *namespace, cluster *harness.Cluster) {
	values := writeTempFile(t, "image: {repository: registry.example.com/slotwise, tag: v1}\nsettings: {cluster: [%s]}", cluster.Seeds())
	n.mustRunHelm("lint", "--strict", chartDirectory, "--values", values)
	require.Contains(t, n.mustRunHelm("install", "slotwise", chartDirectory, "--values", values), "slotwise."+n.name+".svc:6379")
	p := n.mustCreatePod("slotwise")
	requireServiceSelects(n, "slotwise", p.Metadata.Labels)
	requireObjectSelects(n, "policy/v1", "PodDisruptionBudget", "slotwise", p.Metadata.Labels)
	resources := p.getProxyContainer().Resources
	require.Equal(t, []string{"1Gi", "1Gi"}, []string{resources.Limits["memory"], resources.Requests["memory"]})
	require.Equal(t, 35, p.Spec.TerminationGracePeriodSeconds)
	harness.Dial(t, n.startProxyContainer(p).address).MustDo("MSET", "a", "1", "b", "2")

	upgrade := []string{"upgrade", "slotwise", chartDirectory, "--values", values, "--set"}
	n.mustRunHelm(append(upgrade, "shutdown.delaySeconds=600,shutdown.timeoutSeconds=40,replicaCount=null")...)
	p = n.mustCreatePod("slotwise")
	require.Equal(t, 650, p.Spec.TerminationGracePeriodSeconds)
	running := n.startProxyContainer(p)
	running.Signal(syscall.SIGTERM)
	running.admin.WaitForStatus(p.getProxyContainer().ReadinessProbe.HTTPGet.Path, http.StatusServiceUnavailable)
	running.admin.WaitForStatus(p.getProxyContainer().LivenessProbe.HTTPGet.Path, http.StatusOK)
	harness.Dial(t, running.address).MustDo("SET", "a", "accepted during the shutdown delay")

	for setting, value := range map[string]string{"namespace": "shop", "source": "127.0.0.1:7001"} {
		output, err := n.runHelm(append(upgrade, "settings."+setting+"="+value)...)
		require.Error(t, err)
		require.Contains(t, output, fmt.Sprintf(`settings.%s changes from "" to %q`, setting, value))
	}
	n.mustRunHelm(append(upgrade, "settings.namespace=shop,settings.source=127.0.0.1:7001,updateStrategy=Recreate")...)
	require.Contains(t, n.mustCreatePod("slotwise").getProxyContainer().Args, "--namespace=shop")

	// A rolling update can remove source. The last step also shows that the namespace enforces Pod Security.
	n.mustRunHelm(append(upgrade, "settings.namespace=shop,securityContext.allowPrivilegeEscalation=true")...)
	_, err := n.createPod("slotwise")
	require.ErrorContains(t, err, "violates PodSecurity")
}

// allValues has strings that YAML, Helm or the kubelet could reinterpret. Its parameters are the seeds and the key rule.
const allValues = `
image: {repository: "registry.example.com:5000/slotwise", tag: "1.10"}
ports: {redis: 7379, admin: 9191}
settings:
  cluster: [%s]
  cluster-user: "0123"
  cluster-tls: true
  lend-credentials: true
  replica-reads: false
  cross-slot: split
  key-rule: ['{bull}:*', %q]
  sentinel-master: ["true", "1e3"]
  max-input: 2147483648
  max-clients: 1000000
  max-output: 64MiB
  wait-timeout: 1m30s
  workers: 3
secretFiles:
  cluster-password-file: {name: slotwise}
  client-password-file: {name: "1234", key: "007"}
  cluster-ca: {name: tls}
  cluster-cert: {name: tls}
  cluster-key: {name: tls}
  tls-cert: {name: tls}
  tls-key: {name: tls}
  tls-client-ca: {name: tls}
scriptsConfigMap: scripts
stateVolume: {emptyDir: {sizeLimit: 128Mi}}
extraEnv: [{name: SLOTWISE_DATABASES, value: "32"}]
extraVolumes: [{name: sockets, emptyDir: {}}]
extraVolumeMounts: [{name: sockets, mountPath: /run/sockets}]
resources: {limits: {memory: 512Mi}}
podLabels: {version: "1.10", canary: "no"}
podAnnotations: {note: "{{ .Release.Name }}: #1"}
podDisruptionBudget: {maxUnavailable: 25%%}
service: {type: LoadBalancer, annotations: {internal: "true"}}
imagePullSecrets: [{name: registry}]
serviceAccountName: default
nodeSelector: {pool: "1"}
tolerations: [{key: dedicated, operator: Exists, effect: NoExecute, tolerationSeconds: 86400000}]
topologySpreadConstraints: [{topologyKey: zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}]
serviceMonitor: {enabled: true, labels: {release: "2"}}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
`

func testAllOptions(t *testing.T, n *namespace, _ *harness.Cluster) {
	const (
		keyPrefix = `-$(SLOTWISE_DATABASES)$$,é"' #<&>:`
		keyRule   = keyPrefix + "{*}:*"
		script    = "return 'preloaded'"
		name      = "queue-slotwise"
	)
	files := harness.NewTLSFiles(t)
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, TLS: files, Args: []string{"--tls-auth-clients", "optional"}})
	cluster.MustDoOnAllNodes("ACL", "SETUSER", "0123", "on", ">"+controlPassword, "~*", "&*", "+@all")
	n.createDataObject("Secret", "1234", map[string]string{"007": "client-password"})
	n.createDataObject("Secret", "tls", map[string]string{"ca.crt": readFile(t, files.CA), "tls.crt": readFile(t, files.Certificate), "tls.key": readFile(t, files.Key)})
	n.createDataObject("ConfigMap", "scripts", map[string]string{"script.lua": script})
	n.mustRunHelm("install", "queue", chartDirectory, "--values", writeTempFile(t, allValues, cluster.Seeds(), keyRule))

	p := n.mustCreatePod(name)
	require.Equal(t, "registry.example.com:5000/slotwise:1.10", p.getProxyContainer().Image)
	require.Subset(t, p.Metadata.Labels, map[string]string{"version": "1.10", "canary": "no"})
	require.Subset(t, p.getProxyContainer().Args, []string{"--max-input=2147483648", "--max-clients=1000000", "--workers=3"})
	running := n.startProxyContainer(p)

	certificate, err := tls.LoadX509KeyPair(files.Certificate, files.Key)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(certificate.Leaf)
	socket, err := tls.Dial("tcp", running.address, &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{certificate}})
	require.NoError(t, err)
	conn := harness.NewConn(t, socket)
	require.Contains(t, conn.Do("GET", "a").Text, "NOAUTH")
	conn.MustDo("AUTH", "client-password")
	require.Equal(t, "0123", conn.MustDo("ACL", "WHOAMI").Text)
	require.Equal(t, "preloaded", conn.MustDo("EVALSHA", fmt.Sprintf("%x", sha1.Sum([]byte(script))), "0").Text)
	conn.MustDo("SET", keyPrefix+"1:a", "value")
	require.Equal(t, "value", cluster.Shards()[0].Client().Get(t.Context(), "{1}"+keyPrefix+"1:a").Val())
	require.Contains(t, conn.MustDo("SENTINEL", "MASTER", "1e3").String(), "1e3")
	sha := conn.MustDo("SCRIPT", "LOAD", "return 2").Text
	require.FileExists(t, filepath.Join(running.directories["/var/lib/slotwise"], "scripts-v1", sha+".loaded.lua"))
	conn.MustDo("SELECT", "31")

	type service struct {
		Metadata struct{ Labels map[string]string }
		Spec     struct{ Ports []struct{ Port int } }
	}
	require.Equal(t, []struct{ Port int }{{6379}, {26379}}, getObject[service](n, "v1", "Service", name).Spec.Ports)
	requireServiceSelects(n, name+"-metrics", p.Metadata.Labels)
	requireObjectSelects(n, "monitoring.coreos.com/v1", "ServiceMonitor", name, getObject[service](n, "v1", "Service", name+"-metrics").Metadata.Labels)
	require.Equal(t, readAlertRules(t), getObject[struct{ Spec ruleFile }](n, "monitoring.coreos.com/v1", "PrometheusRule", name).Spec)
	dashboard := getObject[struct{ Data map[string]string }](n, "v1", "ConfigMap", name+"-dashboard").Data["slotwise.json"]
	require.JSONEq(t, readFile(t, dashboardPath), dashboard)
}

func testSidecar(t *testing.T, n *namespace, cluster *harness.Cluster) {
	// helm writes the packaged dependency into the parent chart, so this uses a copy.
	parentDirectory := t.TempDir()
	require.NoError(t, os.CopyFS(parentDirectory, os.DirFS("testdata/application")))
	absoluteChartDirectory, err := filepath.Abs(chartDirectory)
	require.NoError(t, err)
	metadata := strings.Replace(readFile(t, "testdata/application/Chart.yaml"), "../../"+chartDirectory, absoluteChartDirectory, 1)
	require.NoError(t, os.WriteFile(filepath.Join(parentDirectory, "Chart.yaml"), []byte(metadata), 0o600))
	n.mustRunHelm("dependency", "update", "--skip-refresh", parentDirectory)

	values := writeTempFile(t, "slotwise: {image: {repository: registry.example.com/slotwise, tag: v1}, settings: {cluster: [%s]}}", cluster.Seeds())
	n.mustRunHelm("install", "shop", parentDirectory, "--values", values)
	p := n.mustCreatePod("shop")
	sidecar := p.Spec.InitContainers[0]
	require.Equal(t, "Always", sidecar.RestartPolicy)
	require.Equal(t, "256Mi", sidecar.Resources.Limits["memory"])
	require.Nil(t, sidecar.ReadinessProbe)
	require.Contains(t, sidecar.Args, "--listen=127.0.0.1:6379")
	require.Len(t, getObject[struct{ Items []struct{} }](n, "apps/v1", "Deployment", "").Items, 1)
	require.Empty(t, getObject[struct{ Items []struct{} }](n, "v1", "Service", "").Items)

	n.mustRunHelm("upgrade", "shop", parentDirectory, "--values", values, "--values", writeTempFile(t, `
slotwise:
  settings: {cluster-user: slotwise, lend-credentials: true}
  secretFiles: {cluster-password-file: {name: slotwise}}
  podMonitor: {enabled: true}
  prometheusRule: {enabled: true}`))
	p = n.mustCreatePod("shop")
	requireObjectSelects(n, "monitoring.coreos.com/v1", "PodMonitor", "shop-slotwise", p.Metadata.Labels)
	running := n.startProxyContainer(p)
	require.Equal(t, "slotwise", harness.Dial(t, running.address).MustDo("ACL", "WHOAMI").Text)
	running.Stop()

	output, err := n.runHelm("template", parentDirectory, "--values", values, "--set", "slotwise.mode=shared")
	require.Error(t, err)
	require.Contains(t, output, "slotwise.mode set to sidecar")
}

// renderChart runs helm template, which contacts no server, and returns its combined output.
func renderChart(t *testing.T, directory string, args ...string) (string, error) {
	t.Helper()
	command := newToolCommand(t, "helm", slices.Concat([]string{"template", directory, "--kubeconfig", writeTempFile(t, ""), "--set", requiredValues}, args)...)
	command.Env = append(command.Env, "HOME="+t.TempDir())
	output, err := command.CombinedOutput()
	return string(output), err
}

func TestChartRejectsInvalidValues(t *testing.T) {
	t.Parallel()
	for values, expectedErrors := range map[string][]string{
		"image.repository=":                                   {"image.repository is required"},
		"image.tag=":                                          {"image.tag or image.digest is required"},
		"settings.cluster=null":                               {"settings.cluster is required"},
		"settings.cluster=redis://u:p@node:1":                 {"settings.cluster contains a password"},
		"settings.cluster-password=p":                         {"set secretFiles.cluster-password-file instead"},
		"settings.shutdown-delay=1m":                          {"set shutdown.delaySeconds instead"},
		"settings.listen=0.0.0.0:6379":                        {"settings.listen repeats ports.redis"},
		"ports.admin=6379":                                    {"ports.redis and ports.admin must differ"},
		"mode=sidecar,serviceMonitor.enabled=true":            {"set podMonitor.enabled for sidecars"},
		"podMonitor.enabled=true,serviceMonitor.enabled=true": {"would scrape each proxy twice"},
		"settings.tls-key=/key,secretFiles.tls-key.name=tls":  {"settings.tls-key and secretFiles.tls-key are both set"},
		"replicas=3,settings.max-clinets=1,settings.namespace=123,settings.wait-timeout=30,resources.limits.memory=null,sidecar.resources.limits.memory=512m": {
			"'replicas' not allowed", "'max-clinets' not allowed", "'/settings/namespace': got number, want string",
			"'/settings/wait-timeout': got number, want string", "'/resources/limits': missing property 'memory'", "'512m' does not match",
		},
	} {
		output, err := renderChart(t, chartDirectory, "--set", values)
		assert.Error(t, err, values)
		for _, expected := range expectedErrors {
			assert.Contains(t, output, expected, values)
		}
	}
}

func TestChartAcceptsAlternativeValues(t *testing.T) {
	t.Parallel()
	digest := "sha256:" + strings.Repeat("0", 64)
	for values, expected := range map[string]string{
		"image.tag=,image.digest=" + digest:                       `"registry.example.com/slotwise@` + digest + `"`,
		`settings.cluster=redis://user@a:1\,redis://user@b:2`:     `"--cluster=redis://user@a:1,redis://user@b:2"`,
		"settings.cluster=null,extraEnv[0].name=SLOTWISE_CLUSTER": `"SLOTWISE_CLUSTER"`,
		"replicaCount=0":         "replicas: 0\n",
		"settings.listen=:63790": `"--listen=:63790"`,
		"settings.sentinel-master=main,service.port=26379": "{name: redis, port: 26379, targetPort: redis}\n\n---",
		"extraEnv[0].name=SLOTWISE_WORKERS":                "- --shutdown-delay=5s\n            - \"--cluster=",
	} {
		output, err := renderChart(t, chartDirectory, "--set", values)
		assert.NoError(t, err, values)
		assert.Contains(t, output, expected)
	}
}

func TestSchemaHasEverySetting(t *testing.T) {
	t.Parallel()
	var schema struct {
		Properties struct {
			Settings struct{ Properties map[string]json.RawMessage }
		}
	}
	require.NoError(t, json.Unmarshal([]byte(readFile(t, chartDirectory+"/values.schema.json")), &schema))
	flags := regexp.MustCompile(`(?m)^ +--([\w-]+)`).FindAllStringSubmatch(harness.Run(t, "serve", "--help").Stdout, -1)
	require.Greater(t, len(flags), 40)
	for _, flag := range flags {
		assert.NotNil(t, schema.Properties.Settings.Properties[flag[1]], "values.schema.json lacks settings.%s", flag[1])
	}
}

// TestChartWithoutSymlinks uses a copy of the chart like the one in a Go module zip.
func TestChartWithoutSymlinks(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	require.NoError(t, os.CopyFS(directory, os.DirFS(chartDirectory)))
	require.NoError(t, os.RemoveAll(filepath.Join(directory, "files")))
	output, err := renderChart(t, directory)
	require.NoError(t, err, output)
	output, err = renderChart(t, directory, "--set", "prometheusRule.enabled=true")
	require.Error(t, err)
	require.Contains(t, output, "copy deploy/alerts.yml there")
}
