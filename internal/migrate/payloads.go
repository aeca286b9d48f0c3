package migrate

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const defaultBulkLimit = 512 << 20

var coreTypes = []string{"string", "list", "set", "zset", "hash", "stream", "none"}

// clusterCapacity summarizes the memory of the cluster's primaries.
type clusterCapacity struct {
	// freeBytes is the total memory left below maxmemory. It is meaningless if unlimited is set.
	freeBytes         int64
	unlimited, evicts bool
}

func (m *migration) readClusterCapacity(ctx context.Context) (c clusterCapacity, err error) {
	err = m.target.ForEachPrimary(ctx, func(conn *redisclient.Conn) error {
		info, err := conn.ReadInfo(ctx, "memory")
		maxMemory := info.Int("maxmemory")
		c.freeBytes += maxMemory - info.Int("used_memory")
		c.unlimited = c.unlimited || maxMemory == 0
		c.evicts = c.evicts || maxMemory > 0 && info.Get("maxmemory_policy") != "noeviction"
		return err
	})
	return c, err
}

// checkPayloads checks that the cluster can hold the source's values, and decides how they are copied.
func (m *migration) checkPayloads(ctx context.Context) error {
	capacity, err := m.readClusterCapacity(ctx)
	if err != nil {
		return err
	}
	info, err := m.readSourceInfo(ctx, "memory")
	if err != nil {
		return err
	}
	partitionExists, err := checkKeysExist(ctx, m.target, m.copiedKeys.partitions)
	if err != nil {
		return err
	}
	isFirstCopy := !slices.Contains(partitionExists, true)
	if size := info.Int("used_memory_dataset"); isFirstCopy && !capacity.unlimited && size > capacity.freeBytes {
		return fmt.Errorf("the source holds %d MiB of data, and the cluster has %d MiB left below maxmemory", size>>20, capacity.freeBytes>>20)
	}
	if capacity.evicts {
		fmt.Fprintln(m.Out, "Warning: the cluster evicts keys when it is full, and a key that it evicts after being verified is lost.")
	}
	return m.prepareValueCopy(ctx)
}

// serverProfile is what decides whether one server can store the values of another.
type serverProfile struct {
	values.Features
	// usedMemory is 0 if it is unknown.
	usedMemory int64
	modules    []string
}

// readProfile returns the profile of conn's server, whose INFO is info. CONFIG and MODULE may be denied.
func readProfile(ctx context.Context, conn *redisclient.Conn, info redisclient.Info) serverProfile {
	p := serverProfile{Features: values.ParseFeatures(info), usedMemory: info.Int("used_memory")}
	p.BulkLimit = defaultBulkLimit
	if reply, err := conn.Do(ctx, "CONFIG", "GET", "proto-max-bulk-len"); err == nil {
		p.BulkLimit = cmp.Or(resp.Int(resp.Field(reply, "proto-max-bulk-len")), p.BulkLimit)
	}
	if reply, err := conn.Do(ctx, "MODULE", "LIST"); err == nil {
		for _, module := range resp.Elements(reply) {
			p.modules = append(p.modules, resp.FieldText(module, "name"))
		}
	}
	return p
}

// readClusterProfile combines the profiles of the primaries: what any of them can hold if the cluster is the origin, and
// otherwise what all of them can.
func (m *migration) readClusterProfile(ctx context.Context) (combined serverProfile, err error) {
	err = m.target.ForEachPrimary(ctx, func(conn *redisclient.Conn) error {
		info, err := conn.ReadInfo(ctx)
		switch p := readProfile(ctx, conn, info); {
		case err != nil:
		case combined.BulkLimit == 0:
			combined = p
		case m.isRollback():
			combined.HasFieldExpiry = combined.HasFieldExpiry || p.HasFieldExpiry
			combined.usedMemory, combined.modules = max(combined.usedMemory, p.usedMemory), append(combined.modules, p.modules...)
		default:
			combined.HasFieldExpiry, combined.BulkLimit = combined.HasFieldExpiry && p.HasFieldExpiry, min(combined.BulkLimit, p.BulkLimit)
			combined.modules = slices.DeleteFunc(combined.modules, func(name string) bool { return !slices.Contains(p.modules, name) })
		}
		return err
	})
	return combined, err
}

// prepareValueCopy reads the features of both sides, and installs typeCopier for the values that the destination cannot
// restore. It fails if a key holds data that the destination cannot represent at all.
func (m *migration) prepareValueCopy(ctx context.Context) error {
	info, err := m.readSourceInfo(ctx)
	if err != nil {
		return fmt.Errorf("cannot use the source: %w", err)
	}
	origin := readProfile(ctx, m.source, info)
	destination, err := m.readClusterProfile(ctx)
	if err != nil {
		return err
	}
	m.chain.sourceFeatures, m.chain.clusterFeatures = origin.Features, destination.Features
	if m.isRollback() {
		origin, destination = destination, origin
	}
	r := m.workers[0].getRoute(0)
	format, err := probeFormat(ctx, r)
	if err != nil {
		return err
	}
	if format == formatRejected {
		m.chain.copiers = append(m.chain.copiers, typeCopier{})
		fmt.Fprintf(m.Out, "Values are copied by type, because %s cannot restore the DUMP payloads of %s.\n", r.destination.label, r.origin.label)
	}
	check := valueCheck{
		checksHashes:  origin.HasFieldExpiry && !destination.HasFieldExpiry,
		checksStreams: origin.HasFieldExpiry && format != formatAccepted, // older streams have nothing that XADD and XCLAIM cannot create
		checksSizes:   origin.usedMemory == 0 || origin.usedMemory >= destination.BulkLimit,
	}
	lacksModule := slices.ContainsFunc(origin.modules, func(name string) bool { return !slices.Contains(destination.modules, name) })
	if check == (valueCheck{}) && !lacksModule && format == formatAccepted {
		return nil
	}
	_, err = m.scanOrigin(ctx, "Checking values", func(database int, names [][]byte) error {
		w := m.workers[0]
		if err := w.source.SelectDatabase(ctx, database); err != nil {
			return err
		}
		r := w.getRoute(database)
		keys, err := w.mapKeys(ctx, r, names)
		if err == nil {
			err = check.checkValues(ctx, r, listOriginNames(keys))
		}
		if err != nil {
			return fmt.Errorf("database %d cannot be copied to %s: %w", database, r.destination.label, err)
		}
		return nil
	})
	return err
}

// payloadFormat says whether the destination accepts the version of the origin's DUMP payloads.
type payloadFormat uint8

const (
	formatUnknown payloadFormat = iota
	formatAccepted
	formatRejected
)

// probeFormat finds out whether the destination of r accepts the payloads of its origin.
func probeFormat(ctx context.Context, r route) (payloadFormat, error) {
	if r.origin.PredatesRedis7 {
		return formatAccepted, nil
	} else if r.destination.PredatesRedis7 {
		return formatRejected, nil
	}
	// FUNCTION DUMP works on an empty server, and its payload has the same version footer as a key's.
	sample, err := redisclient.Batch{Idempotent: true}.Do(ctx, r.origin, cutover.ProbeKey, "FUNCTION", "DUMP")
	if redisclient.IsDenied(err) {
		return formatUnknown, nil
	} else if err != nil {
		return formatUnknown, fmt.Errorf("FUNCTION DUMP on %s: %w", r.origin.label, err)
	}
	switch err := probeRestore(ctx, r.destination, resp.Text(sample)); {
	case err == nil || redisclient.HasCode(err, "ERR Bad data format"):
		return formatAccepted, nil
	case redisclient.HasCode(err, "ERR DUMP payload version") || redisclient.IsDenied(err): // RESTORE is in @dangerous
		return formatRejected, nil
	default:
		return formatUnknown, fmt.Errorf("%s does not accept RESTORE: %w", r.destination.label, err)
	}
}

// probeRestore makes destination parse payload. The key is restored as already expired, so it is not stored.
func probeRestore(ctx context.Context, destination keyspace, payload []byte) error {
	_, err := redisclient.Batch{Idempotent: true}.Do(ctx, destination, cutover.ProbeKey, "RESTORE", cutover.ProbeKey, "1", string(payload), "ABSTTL")
	return err
}

// valueCheck selects the values of core types that the preflight reads in full.
type valueCheck struct{ checksHashes, checksStreams, checksSizes bool }

// checkValues fails if the destination of r can neither restore nor rebuild one of the origin's keys in names.
func (c valueCheck) checkValues(ctx context.Context, r route, names [][]byte) error {
	batch := redisclient.Batch{Idempotent: true}
	for _, name := range names {
		batch.Add("TYPE", name)
	}
	if c.checksSizes {
		for _, name := range names {
			batch.AddCommand(string(name), "MEMORY", "USAGE", string(name))
		}
	}
	isModuleType, needsReading := make([]bool, len(names)), make([]bool, len(names))
	if err := r.origin.Run(ctx, &batch, func(i int, reply []byte) error {
		if i >= len(names) { // the size is an estimate, and an error reads as 0
			needsReading[i-len(names)] = needsReading[i-len(names)] || resp.Int(reply) > r.destination.BulkLimit/4
			return nil
		}
		valueType := string(resp.Text(reply))
		isModuleType[i] = !slices.Contains(coreTypes, valueType)
		needsReading[i] = needsReading[i] || c.checksHashes && valueType == "hash" || c.checksStreams && valueType == "stream"
		return redisclient.ParseError(reply)
	}); err != nil {
		return err
	}
	for i, name := range names {
		if isModuleType[i] {
			needsReading[i] = false
			if err := checkModuleValue(ctx, r, name); err != nil {
				return err
			}
		}
	}
	return values.Check(ctx, r.origin.Server, r.destination.Features, filterKeys(names, needsReading, true))
}

// checkModuleValue fails if the destination of r cannot restore the origin's key name, which has no core type.
func checkModuleValue(ctx context.Context, r route, name []byte) error {
	reply, err := redisclient.Batch{Idempotent: true}.Do(ctx, r.origin, string(name), "DUMP", string(name))
	if err != nil || resp.IsNull(reply) {
		return err
	}
	payload := resp.Text(reply)
	if int64(len(payload)) > r.destination.BulkLimit {
		return fmt.Errorf("key %.100q dumps to %d bytes; raise the destination's proto-max-bulk-len and client-query-buffer-limit above that", name, len(payload))
	}
	if err = probeRestore(ctx, r.destination, payload); isPayloadRejected(err) {
		return fmt.Errorf("key %.100q has a type that only RESTORE can create; use a destination with its module and a version as new as the origin's, or delete the key: %w", name, err)
	}
	return err
}
