package secrets

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/slotwise/slotwise/config"
)

var testKey = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))

// issueCertificate returns a PEM certificate for testKey that is valid for a day, starting startDays from now.
func issueCertificate(t *testing.T, subject, issuer string, startDays float64) string {
	t.Helper()
	const day = 24 * time.Hour
	start := time.Now().Add(time.Duration(startDays * float64(day)))
	template := &x509.Certificate{Subject: pkix.Name{CommonName: subject}, NotBefore: start, NotAfter: start.Add(day)}
	encoded, err := x509.CreateCertificate(rand.Reader, template, &x509.Certificate{Subject: pkix.Name{CommonName: issuer}}, testKey.Public(), testKey)
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: encoded}))
}

// The values of startDays.
const (
	expired     = -2
	valid       = -0.1
	notYetValid = 0.5
)

func TestCertificateOutsideItsValidityDoesNotReplaceAValidOne(t *testing.T) {
	t.Chdir(t.TempDir())
	encodedKey, err := x509.MarshalPKCS8PrivateKey(testKey)
	require.NoError(t, err)
	writeFile(t, "key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: encodedKey})))
	synctest.Test(t, func(t *testing.T) {
		writeFile(t, "cert", issueCertificate(t, "first", "ca", valid))
		writeFile(t, "ca", issueCertificate(t, "ca", "ca", valid))
		core, logs := observer.New(zap.WarnLevel)
		w := NewWatcher(zap.New(core))
		getPair, getPool, err := w.watchTLSFiles("cert", "key", "ca")
		require.NoError(t, err)
		firstPool := getPool()

		for _, c := range []struct{ path, content, expected string }{
			{"cert", issueCertificate(t, "second", "ca", expired), `"CN=second" expired at`},
			{"cert", issueCertificate(t, "second", "ca", valid) + issueCertificate(t, "ca", "root", expired), `"CN=ca" expired at`},
			{"cert", issueCertificate(t, "second", "ca", notYetValid), `"CN=second" is not valid before`},
			{"ca", issueCertificate(t, "ca", "ca", expired), `"CN=ca" expired at`},
			{"ca", issueCertificate(t, "old", "old", expired) + issueCertificate(t, "ca", "ca", notYetValid), `"CN=ca" is not valid before`},
		} {
			writeFile(t, c.path, c.content)
			pollTwice(w)
			pollTwice(w)
			require.Equal(t, "first", getPair()[0].Leaf.Subject.CommonName)
			require.True(t, firstPool == getPool())
			warnings := logs.TakeAll()
			require.Len(t, warnings, 1)
			require.Contains(t, warnings[0].ContextMap()["error"], c.expected)
		}
		_, err = NewWatcher(zap.NewNop()).ListenerTLS(&config.Clients{Cert: "cert", Key: "key"})
		require.ErrorContains(t, err, "is not valid before")
		_, err = NewWatcher(zap.NewNop()).ClusterTLS(&config.Cluster{TLS: true, CA: "ca"})
		require.ErrorContains(t, err, "is not valid before")

		time.Sleep(13 * time.Hour) // on the fake clock
		w.pollFiles()
		require.Equal(t, "second", getPair()[0].Leaf.Subject.CommonName)
		require.False(t, firstPool == getPool())

		writeFile(t, "cert", issueCertificate(t, "third", "ca", valid)+issueCertificate(t, "ca", "root", valid)+issueCertificate(t, "root", "old", expired))
		pollTwice(w)
		require.Equal(t, "third", getPair()[0].Leaf.Subject.CommonName, "an expired cross-signature is harmless")
	})
}
