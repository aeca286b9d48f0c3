package migrate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const commandsTimeout = 5 * time.Second

// runPreflight checks every precondition of the migration, and writes nothing. It leaves the stream attached.
func (m *migration) runPreflight(ctx context.Context) error {
	if err := m.connectToSource(ctx, m.Source); err != nil {
		return err
	}
	if err := runSteps(ctx,
		m.checkSource, m.checkPermissions, m.checkClocks, m.checkRules, m.checkDatabases, m.checkNames, m.checkPayloads,
		m.checkOverwrites, m.checkLibraries, m.installLargeKeyCopier,
	); err != nil {
		return err
	}
	if m.Mode == Cutover {
		if err := m.supplyScripts(ctx, false); err != nil {
			return err
		}
	}
	return m.attachChangeSource(ctx, firstPassReason)
}

// checkSource checks that the source is a standalone primary of version 5 or later, and reads its run ID and commands.
func (m *migration) checkSource(ctx context.Context) error {
	info, err := m.readSourceInfo(ctx) // before Redis 7.0, naming several sections is a syntax error
	if err != nil {
		return fmt.Errorf("cannot use the source: %w", err)
	}
	switch {
	case info.Get("cluster_enabled") == "1":
		return errors.New("the source is a cluster node, and migrate needs a standalone server")
	case info.Get("role") != "master":
		return errors.New("the source is a replica; give the address of its primary")
	case info.Int("redis_version") < 5:
		return fmt.Errorf("the source is version %s, and migrate needs 5.0 or later", info.Get("redis_version"))
	}
	m.sourceRunID = info.Get("run_id")
	if m.commandTable, err = m.readSourceCommands(ctx, values.ParseFeatures(info)); redisclient.IsDenied(err) {
		m.commandTable = commands.Builtin()
	} else if err != nil {
		return fmt.Errorf("cannot use the source: %w", redisclient.Redact(err))
	}
	return nil
}

// readSourceCommands returns the source's commands. Unlike the built-in table, they include those of its modules.
func (m *migration) readSourceCommands(ctx context.Context, features values.Features) (*commands.Table, error) {
	if features.PredatesRedis7 {
		reply, err := m.source.Do(ctx, "COMMAND")
		return commands.ExtendBuiltin(reply), err
	}
	return readCommandTable(ctx, m.Source)
}

// readCommandTable returns the commands of server, whose version must be 7.0 or later.
func readCommandTable(ctx context.Context, server redisclient.Endpoint) (*commands.Table, error) {
	client := redisclient.NewClient(server, 0, commandsTimeout)
	defer client.Close()
	return commands.FromServer(ctx, client)
}

// checkRules starts following the cluster's key rules, unless the migration uses a namespace.
func (m *migration) checkRules(ctx context.Context) error {
	if m.KeyMapping.Namespace() != "" {
		return nil
	}
	return m.keyMapper.watchRules(ctx, m.Cluster, nil)
}

// checkNames checks that every key of the source has a valid name in the cluster.
func (m *migration) checkNames(ctx context.Context) error {
	_, total, err := m.countSourceKeys(ctx)
	if err != nil {
		return err
	}
	if !m.keyMapper.registered {
		fmt.Fprintf(m.Out, "The source has %d keys.\n", total)
	}
	if m.KeyMapping.Namespace() != "" {
		return nil
	}
	_, err = m.scanSource(ctx, "Checking names", func(database int, names [][]byte) error {
		for _, name := range names {
			if _, err := m.keyMapper.mapKey(database, name); err != nil {
				return err
			}
		}
		return nil
	})
	return err
}

func (m *migration) checkLibraries(ctx context.Context) error {
	_, err := m.planLibraries(ctx)
	return err
}
