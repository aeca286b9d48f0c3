package secrets

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/slotwise/slotwise/config"
)

type (
	keyPair  []tls.Certificate
	certPool *x509.CertPool
)

// ListenerTLS returns the configuration for TCP listeners, or nil for plaintext. Each handshake uses the latest valid
// contents of the files.
func (w *Watcher) ListenerTLS(settings *config.Clients) (*tls.Config, error) {
	if settings.Cert == "" {
		return nil, nil
	}
	pair, pool, err := w.watchTLSFiles(settings.Cert, settings.Key, settings.CA)
	if err != nil {
		return nil, fmt.Errorf("TLS for clients: %w", err)
	}
	clientAuth := tls.NoClientCert
	if settings.CA != "" {
		clientAuth = tls.RequireAndVerifyClientCert
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
			return &tls.Config{MinVersion: tls.VersionTLS12, Certificates: pair(), ClientCAs: pool(), ClientAuth: clientAuth}, nil
		},
	}, nil
}

// ClusterTLS returns a source of configurations for dialling nodes, or nil for plaintext.
func (w *Watcher) ClusterTLS(settings *config.Cluster) (func(serverName string) *tls.Config, error) {
	if !settings.TLS {
		return nil, nil
	}
	pair, pool, err := w.watchTLSFiles(settings.Cert, settings.Key, settings.CA)
	if err != nil {
		return nil, fmt.Errorf("TLS to the cluster: %w", err)
	}
	override := settings.ServerName
	return func(serverName string) *tls.Config {
		return &tls.Config{MinVersion: tls.VersionTLS12, Certificates: pair(), RootCAs: pool(), ServerName: cmp.Or(override, serverName)}
	}, nil
}

// watchTLSFiles returns getters of the key pair at the paths cert and key, and of the CA bundle at the path ca. The
// getter for an empty path returns nil.
func (w *Watcher) watchTLSFiles(cert, key, ca string) (pair func() keyPair, pool func() certPool, err error) {
	pair = func() keyPair { return nil }
	pool = func() certPool { return nil }
	if cert != "" {
		pair, err = watchFiles(w, parseKeyPair, cert, key)
	}
	if ca != "" && err == nil {
		pool, err = watchFiles(w, parseCertPool, ca)
	}
	return pair, pool, err
}

func parseKeyPair(contents [][]byte) (keyPair, error) {
	if err := checkPEMComplete(contents[0]); err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(contents[0], contents[1])
	if err != nil {
		return nil, err
	}
	// Only the leaf and its issuer are checked: above them, a chain may keep an expired cross-signature that peers ignore.
	leaf := certificate.Leaf
	issuers := slices.DeleteFunc(parseCertificates(contents[0]), func(c *x509.Certificate) bool { return !bytes.Equal(c.RawSubject, leaf.RawIssuer) })
	return keyPair{certificate}, cmp.Or(checkAnyValid(leaf), checkAnyValid(issuers...))
}

func parseCertPool(contents [][]byte) (certPool, error) {
	pool, certificates := x509.NewCertPool(), parseCertificates(contents[0])
	if len(certificates) == 0 {
		return nil, errors.New("no PEM certificate found")
	}
	for _, certificate := range certificates {
		pool.AddCert(certificate)
	}
	// Public bundles retain expired authorities, so only a bundle without a valid one is rejected.
	return pool, cmp.Or(checkPEMComplete(contents[0]), checkAnyValid(certificates...))
}

// parseCertificates returns the well-formed certificates among the PEM blocks of content.
func parseCertificates(content []byte) (certificates []*x509.Certificate) {
	for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
		if certificate, err := x509.ParseCertificate(block.Bytes); err == nil && block.Type == "CERTIFICATE" {
			certificates = append(certificates, certificate)
		}
	}
	return certificates
}

// notYetValidError rejects a file that becomes valid at validFrom without changing.
type notYetValidError struct {
	subject   string
	validFrom time.Time
}

func (e *notYetValidError) Error() string {
	return fmt.Sprintf("the certificate %q is not valid before %s", e.subject, e.validFrom.Format(time.RFC3339))
}

// checkAnyValid returns nil if certificates is empty, or if any of them is within its validity period. Otherwise it
// reports the one that becomes valid first, or else an expired one.
func checkAnyValid(certificates ...*x509.Certificate) error {
	var expired error
	var earliest *notYetValidError
	for _, c := range certificates {
		switch now := time.Now(); {
		case now.After(c.NotAfter):
			expired = fmt.Errorf("the certificate %q expired at %s", c.Subject, c.NotAfter.Format(time.RFC3339))
		case !now.Before(c.NotBefore):
			return nil
		case earliest == nil || c.NotBefore.Before(earliest.validFrom):
			earliest = &notYetValidError{c.Subject.String(), c.NotBefore}
		}
	}
	if earliest != nil {
		return earliest
	}
	return expired
}

// checkPEMComplete rejects a chain or bundle that ends inside a block, which the standard library would accept without
// that block.
func checkPEMComplete(content []byte) error {
	for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
		content = rest
	}
	if bytes.Contains(content, []byte("-----")) {
		return errors.New("the last PEM block is incomplete")
	}
	return nil
}
