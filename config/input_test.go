package config

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func TestRepeatedFlagIsRejectedInEveryCommand(t *testing.T) {
	for arguments, flag := range map[string]string{
		"serve --cluster a:1 --namespace a --namespace b":             "--namespace",
		"serve --cluster a:1 --namespace a --namespace=a":             "--namespace",
		"serve --cluster a:1 --replica-reads --replica-reads=false":   "--replica-reads",
		"serve --cluster-password hunter2 --cluster-password hunter3": "--cluster-password",
		"serve --config a --config b":                                 "--config",
		"dev --listen :1 --listen :2":                                 "--listen",
		"slot --namespace a --namespace b k":                          "--namespace",
		"status --cluster a:1 --json --json":                          "--json",
		"check --source a:1 --source b:1":                             "--source",
		"migrate --cluster a:1 --source a:2 --source a:3":             "--source",
		"rules list --cluster a:1 --cluster-user a --cluster-user b":  "--cluster-user",
		"rules add --cluster a:1 --move-keys {a}:* --move-keys=false": "--move-keys",
	} {
		_, err := parseSettings(t, arguments, "", "")
		require.EqualError(t, err, flag+": is given more than once, but takes one value; keep one", arguments)
	}
	_, err := parseSettings(t, "serve --cluster a:1 --cluster b:1 --listen :1 --listen :2 --key-rule {a}:* --key-rule {b}:*", "", "")
	require.NoError(t, err)
}

func TestEmptyPasswordIsRejected(t *testing.T) {
	const serve, lend = "serve --cluster a:1 ", "serve --cluster a:1 --lend-credentials "
	for _, name := range []string{"client-password", "client-password-file", "cluster-password", "cluster-password-file", "source-password-file", "tls-client-ca"} {
		_, err := Parse(append(strings.Fields(lend), "--"+name, ""), nil)
		require.ErrorContains(t, err, "--"+name+": is empty")
		_, err = parseSettings(t, lend, "", "workers: 1\n"+name+": ''\n")
		require.ErrorContains(t, err, "c.yaml:2: "+name+": is empty")
	}
	for _, assignment := range []string{"SLOTWISE_CLIENT_PASSWORD=", "SLOTWISE_CLIENT_PASSWORD=\r\n", "SLOTWISE_CLIENT_PASSWORD_FILE="} {
		_, err := Parse(strings.Fields(lend), []string{assignment})
		variable, _, _ := strings.Cut(assignment, "=")
		require.ErrorContains(t, err, variable+": is empty")
	}
	// These empty variables leave no access open.
	for arguments, environment := range map[string]string{
		serve:                             "SLOTWISE_CLIENT_PASSWORD= SLOTWISE_CLUSTER_PASSWORD=",
		lend:                              "SLOTWISE_CLIENT_PASSWORD= SLOTWISE_CLIENT_PASSWORD_FILE=f",
		lend + "--client-password secret": "SLOTWISE_CLIENT_PASSWORD=",
	} {
		_, err := parseSettings(t, arguments, environment, "")
		require.NoError(t, err, arguments)
	}
}

func TestMisplacedCharacterIsNamedWithItsLine(t *testing.T) {
	encoder := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	for line, expected := range map[string]string{
		"namespace:\u00a0shop":                 "U+00A0 (no-break space)",
		"namespace: shop\u00a0":                "U+00A0 (no-break space)",
		"\u00a0\u00a0- b:2":                    "U+00A0 (no-break space)",
		"\u00a0":                               "U+00A0 (no-break space)",
		"cluster-password: \u00a0hunter2":      "U+00A0 (no-break space)",
		"cluster-password: 'hunter2'\u00a0# x": "U+00A0 (no-break space)",
		"max-input: 5\u202fMiB":                "U+202F (narrow no-break space)",
		"workers:\u30001":                      "U+3000 (ideographic space)",
		"cluster-password: hunter2\u200b":      "U+200B (zero width space)",
		"\ufeffworkers: 1":                     "U+FEFF (zero width no-break space)",
		"max\u00adclients: 1":                  "U+00AD (soft hyphen)",
		"workers: 1\x1b":                       "U+001B (control)",
		"cluster-password: “hunter2”":          "U+201C (left double quotation mark)",
		"key-rule: ['{a}:*', ‘{b}:*’]":         "U+2018 (left single quotation mark)",
		"  - „b:2“":                            "U+201E (double low-9 quotation mark)",
		"max–clients: 1":                       "U+2013 (en dash)",
		"  — b:2":                              "U+2014 (em dash)",
		"workers：1":                            "U+FF1A (fullwidth colon)",
		"```":                                  "a Markdown code fence",
		"\t- b:2":                              "indented with a tab",
	} {
		file := "cluster:\r\n  - a:1\r\n" + line + "\r\n"
		wideFile, err := encoder.String(file)
		require.NoError(t, err)
		for _, content := range []string{file, wideFile} {
			_, err := parseSettings(t, "serve", "", content)
			require.ErrorContains(t, err, "c.yaml:3: ", "%q", line)
			require.ErrorContains(t, err, expected)
			require.NotContains(t, err.Error(), "hunter")
		}
	}
	_, err := parseSettings(t, "serve", "", "cluster: a:1\nnamespace:\xa0shop\n")
	require.ErrorContains(t, err, "c.yaml:2: the line is not valid UTF-8")
}

func TestDeliberateCharactersAreKept(t *testing.T) {
	for value, expected := range map[string]string{
		"'a\u00a0b'": "a\u00a0b", `"“a\"` + "\u200b\"": "“a\"\u200b", "'it''s\u00a0'": "it's\u00a0", "l’été–1": "l’été–1", "\ta # “b”\u00a0c": "a",
	} {
		line, err := parseSettings(t, "serve", "", fmt.Sprintf("# –\u00a0“\ncluster: a:1\ncluster-password: %s\n", value))
		require.NoError(t, err, value)
		require.Equal(t, expected, string(line.Serve.Cluster.Password))
	}
}

func TestUnixSocketMode(t *testing.T) {
	const serve = "serve --cluster a:1 --listen unix:s"
	for _, text := range []string{"660", "0660", "0o660"} {
		line, err := parseSettings(t, serve, "", "unix-socket-mode: "+text)
		require.NoError(t, err)
		require.Equal(t, FileMode(0o660), line.Serve.Clients.UnixSocketMode)
	}
	for text, expected := range map[string]string{"rw": "octal", "668": "octal", "1777": "octal", "0": "write permission", "444": "write permission"} {
		_, err := parseSettings(t, serve+" --unix-socket-mode "+text, "", "")
		require.ErrorContains(t, err, expected)
	}
	_, err := parseSettings(t, "serve --cluster a:1 --unix-socket-mode 600", "", "")
	require.ErrorContains(t, err, "no effect without a Unix socket")
}

func FuzzCheckCharacters(f *testing.F) {
	f.Add([]byte("a: '\u00a0'\r\n\t- “b”"))
	f.Add([]byte("\xff\xfea\x00\xa0"))
	f.Fuzz(func(t *testing.T, content []byte) {
		if err := checkCharacters("c.yaml", content, true); err != nil {
			require.Regexp(t, `^c\.yaml:\d+: the line [ -~]+$`, err.Error())
		}
	})
}
