package migrate

import (
	"bytes"
	"context"
	"fmt"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// Commands that a migration needs and that the other preflight checks do not run. $K stands for cutover.ProbeKey.
var (
	requiredSourceCommands  = []string{"SCAN 0", "DUMP $K", "EXISTS $K", "TYPE $K", "SCRIPT EXISTS x"}
	requiredLeaseCommands   = []string{"EVAL x 0", "SET $K x", "DEL $K"}
	requiredClusterCommands = []string{
		"DUMP $K", "PEXPIRETIME $K", "UNLINK $K", "SADD $K x", "SREM $K x", "SMISMEMBER $K x", "SSCAN $K 0", "SET $K x",
		"CLIENT SETNAME x", "CLIENT LIST", "CLIENT KILL ID 0", "WAIT 0 0", "FUNCTION LOAD x", "FUNCTION DELETE x",
	}
)

// checkPermissions checks the ACL permissions on both sides, and that all proxies follow this migration.
func (m *migration) checkPermissions(ctx context.Context) error {
	if !m.isOffline() { // whose user may lack MULTI, and fails at its first read without harm
		if err := checkCommandsAllowed(ctx, m.source, "the source", requiredSourceCommands); err != nil {
			return err
		}
	}
	if err := m.target.WithOwner(ctx, cutover.ProbeKey, func(conn *redisclient.Conn) error {
		return checkCommandsAllowed(ctx, conn, "the cluster", requiredClusterCommands)
	}); err != nil {
		return err
	}
	// SCAN lists every key, so an unreadable one would stop the copy midway. m.owner serves as a random key name.
	if _, err := m.source.Do(ctx, "EXISTS", m.owner); err != nil {
		return fmt.Errorf("the source's user must be allowed every key: %w", err)
	}
	if m.isOffline() {
		return nil
	}
	_, err := cutover.ListSourceProxies(ctx, m.source, m.Source, m.store.Identity)
	if err != nil && m.Mode != Cutover {
		fmt.Fprintf(m.Out, "Warning: a cutover would be refused, because %v.\n", err)
		return nil
	}
	return err
}

// checkCommandsAllowed fails if conn's user may not run one of required. It queues the commands in a transaction and
// discards it, so that the server validates each command without running it.
func checkCommandsAllowed(ctx context.Context, conn *redisclient.Conn, serverLabel string, required []string) error {
	if _, err := conn.Do(ctx, "MULTI"); err != nil {
		return fmt.Errorf("%s forbids commands that a migration needs: %w", serverLabel, err)
	}
	var forbidden []string
	for _, command := range required {
		_, err := conn.Do(ctx, strings.Fields(strings.ReplaceAll(command, "$K", cutover.ProbeKey))...)
		if redisclient.HasCode(err, "NOPERM", "ERR") {
			forbidden = append(forbidden, strings.ToUpper(strings.ReplaceAll(commands.Builtin().Lookup(bytes.Fields([]byte(command))).Name, "|", " ")))
		}
	}
	_, err := conn.Do(ctx, "DISCARD")
	if len(forbidden) > 0 {
		return fmt.Errorf("%s forbids commands that a migration needs: %s; use a user that may run these, if the service has one", serverLabel, strings.Join(forbidden, ", "))
	}
	return err
}
