package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scriptstore"
)

// findMissingScripts returns the SHAs that clients run and whose bodies no proxy has. It omits scripts that the source
// no longer caches, and stores the bodies that the source returns for SCRIPT SHOW.
func (m *migration) findMissingScripts(ctx context.Context) (missing []string, err error) {
	requested, err := m.store.ListMissingScripts(ctx)
	if err != nil {
		return nil, err
	}
	cached, err := m.listCachedScripts(ctx, requested)
	for _, sha := range cached {
		if body, err := m.source.Do(ctx, "SCRIPT", "SHOW", sha); err != nil {
			missing = append(missing, sha)
		} else if err := m.store.SupplyScript(ctx, resp.Text(body)); err != nil {
			return nil, err
		}
	}
	return missing, err
}

// listCachedScripts returns those of shas that the source has in its script cache.
func (m *migration) listCachedScripts(ctx context.Context, shas []string) (cached []string, err error) {
	if len(shas) == 0 {
		return nil, nil
	}
	reply, err := m.source.Do(ctx, slices.Concat([]string{"SCRIPT", "EXISTS"}, shas)...)
	for i, result := range redisclient.ParseStrings(reply) {
		if i < len(shas) && result == "1" {
			cached = append(cached, shas[i])
		}
	}
	return cached, err
}

// supplyScripts loads ScriptDirectory and, if store is set, stores the missing bodies that it contains.
func (m *migration) supplyScripts(ctx context.Context, store bool) error {
	if m.ScriptDirectory == "" {
		return nil
	}
	registry, err := scripts.NewRegistry(scripts.Options{})
	if err != nil {
		return err
	}
	defer registry.Close()
	if _, err := registry.Preload(m.ScriptDirectory); err != nil || !store {
		return err
	}
	requested, err := m.store.ListMissingScripts(ctx)
	for _, sha := range requested {
		if body := findScriptBody(registry, sha); body != nil {
			err = errors.Join(err, m.store.SupplyScript(ctx, body))
		}
	}
	return err
}

// findScriptBody returns a body whose SHA-1 is exactly sha, or nil. The registry holds normalized files, and clients
// may have sent them with other line endings or a byte order mark.
func findScriptBody(registry *scripts.Registry, sha string) []byte {
	script := registry.FindBySHA([]byte(sha))
	if script == nil {
		return nil
	}
	bare := strings.TrimSuffix(string(script.Original.Body), "\n")
	for _, byteOrderMark := range []string{"", "\ufeff"} {
		for _, ending := range []string{"\n", "\r\n"} {
			for _, text := range []string{bare, bare + "\n"} {
				body := []byte(byteOrderMark + strings.ReplaceAll(text, "\n", ending))
				if scripts.SHA(body) == sha {
					return body
				}
			}
		}
	}
	return nil
}

// importScripts stores the scripts that the source has cached and that proxies have collected for another migration. That is
// the same source's if they have since been restarted with another key mapping, and clients do not load their scripts again.
func (m *migration) importScripts(ctx context.Context) error {
	indexKeys, err := cutover.ListIndexKeys(ctx, m.target)
	if err != nil {
		return err
	}
	ownKey := m.store.Identity.Key() + scriptstore.MigrationSuffix
	for _, key := range indexKeys {
		if key == ownKey || !strings.HasSuffix(key, "}"+scriptstore.MigrationSuffix) {
			continue
		}
		hash := scriptstore.Hash{Router: m.target, Key: key}
		shas, err := hash.ListSHAs(ctx)
		if err == nil {
			shas, err = m.listCachedScripts(ctx, shas)
		}
		if err != nil {
			return err
		}
		if err := hash.VisitBodies(ctx, func(sha string) bool { return slices.Contains(shas, sha) }, func(_ string, body []byte) error {
			return m.store.SupplyScript(ctx, body)
		}); err != nil {
			return err
		}
	}
	return nil
}

// waitForScripts keeps copying changes until every script in use has a known body, for at most ScriptWait.
func (m *migration) waitForScripts(ctx context.Context) error {
	if err := m.importScripts(ctx); err != nil {
		return fmt.Errorf("cannot import the scripts of other migrations: %w", err)
	}
	var reported []string
	for startedAt := time.Now(); ; {
		if err := errors.Join(m.catchUp(ctx), m.supplyScripts(ctx, true)); err != nil {
			return err
		}
		missing, err := m.findMissingScripts(ctx)
		if err != nil || len(missing) == 0 {
			return err
		}
		advice := fmt.Sprintf("clients run scripts whose bodies no proxy has seen: %s; "+
			"send each with SCRIPT LOAD through a proxy, or give their directory with --scripts", strings.Join(missing, ", "))
		if time.Since(startedAt) > m.ScriptWait {
			return errors.New(advice)
		}
		if !slices.Equal(missing, reported) {
			reported = missing
			fmt.Fprintf(m.Out, "Waiting, because %s.\n", advice)
		}
		if err := redisclient.Sleep(ctx, 100*time.Millisecond); err != nil {
			return err
		}
	}
}
