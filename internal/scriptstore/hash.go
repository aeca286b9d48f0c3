package scriptstore

import (
	"context"
	_ "embed" // for updateScript
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
)

// This file has the storage format, and the commands that read and write it.

//go:embed update.lua
var updateScript string

const (
	// allowOOM makes a script run on a node that is over maxmemory, as SCRIPT LOAD and SCRIPT FLUSH do.
	allowOOM    = "#!lua flags=allow-oom\n"
	indexScript = allowOOM + "return redis.call('SADD', KEYS[1], KEYS[1], ARGV[1])"

	shaLength = 40

	// maxOverrunBytes is how much SCRIPT LOAD may add to the store while its node is over maxmemory.
	maxOverrunBytes = 1 << 20
)

// Usage is an amount of scripts.
type Usage struct {
	Count int64 `json:"scripts"`
	Bytes int64 `json:"bytes"`
}

// tierLimits has the capacity of each tier. A body may take half of its tier's bytes.
var tierLimits = [...]Usage{
	scripts.TierEvaluated: {Count: 1024, Bytes: 4 << 20},
	scripts.TierReused:    {Count: 4096, Bytes: 16 << 20},
	scripts.TierLoaded:    {Count: 16384, Bytes: 64 << 20},
}

func fitsTier(size int, tier scripts.Tier) bool { return int64(size) <= tierLimits[tier].Bytes/2 }

// errCorrupt means that a body is absent or does not match its SHA.
var errCorrupt = errors.New("the stored body does not match its SHA")

// headerFields are the fields of a header, in the order in which updateScript returns them.
var headerFields = []string{"id", "revision", "flush", "lost", "count:1", "bytes:1", "count:2", "bytes:2", "count:3", "bytes:3"}

// header describes the whole store. It is zero if the key does not exist.
type header struct {
	// id changes when the store is created or has lost a script. revision rises with each write.
	id       string
	revision int64
	// flushStamp and lossStamp are the times of the latest flush and loss, in Unix microseconds on the node's clock, or 0.
	flushStamp, lossStamp int64
	usage                 Usage
}

// parseValue returns the text of a field's value, which is empty if the field does not exist.
func parseValue(reply []byte) string {
	if resp.IsNull(reply) {
		return ""
	}
	return string(resp.Text(reply))
}

// parseValues is parseValue for each element of a reply to HMGET.
func parseValues(reply []byte) (values []string) {
	for _, element := range resp.Elements(reply) {
		values = append(values, parseValue(element))
	}
	return values
}

// parseHeader parses the values of headerFields. An invalid number counts as 0.
func parseHeader(values []string) header {
	getNumber := func(index int) int64 {
		number, _ := strconv.ParseInt(values[index], 10, 64)
		return number
	}
	h := header{id: values[0], revision: getNumber(1), flushStamp: getNumber(2), lossStamp: getNumber(3)}
	for index := 4; index < len(headerFields); index += 2 {
		h.usage.Count, h.usage.Bytes = h.usage.Count+getNumber(index), h.usage.Bytes+getNumber(index+1)
	}
	return h
}

// metadata describes one stored script. It is zero if the store lacks the script.
type metadata struct {
	tier scripts.Tier
	size int
	// sentAt is when a client last sent the body, in Unix microseconds on the node's clock.
	sentAt int64
}

// parseMetadata parses the value "TIER SIZE TIME" of a script's meta field. An invalid one gives the zero value.
func parseMetadata(text string) metadata {
	var m metadata
	if text == "" {
		return m
	}
	if _, err := fmt.Sscanf(text, "%d %d %d", &m.tier, &m.size, &m.sentAt); err != nil || m.tier == scripts.NoTier || m.tier > scripts.TierLoaded || m.size < 0 {
		return metadata{}
	}
	return m
}

// omitFlushed zeroes the elements of found that precede flushStamp, and returns found.
func omitFlushed(found []metadata, flushStamp int64) []metadata {
	for index, stored := range found {
		if stored.sentAt < flushStamp {
			found[index] = metadata{}
		}
	}
	return found
}

// NormalizeSHA returns sha in lower case, and whether it is 40 hexadecimal digits.
func NormalizeSHA(sha []byte) (normalized string, isValid bool) {
	if len(sha) != shaLength {
		return "", false
	}
	normalized = strings.ToLower(string(sha))
	return normalized, len(normalized) == shaLength && strings.Trim(normalized, "0123456789abcdef") == ""
}

// Hash is a hash in the cluster that maps SHAs to script bodies: that of the store, or that of a migration.
type Hash struct {
	Router *redisclient.Router
	Key    string
	// node, if set, gets the reads in place of the key's primary.
	node *redisclient.Node
}

// runCommand runs the idempotent command name with h.Key and arguments.
func (h Hash) runCommand(ctx context.Context, name string, arguments ...string) ([]byte, error) {
	command := append([]string{name, h.Key}, arguments...)
	if h.node != nil {
		return h.Router.DoOnNode(ctx, h.node, 0, command...)
	}
	return h.Router.DoIdempotent(ctx, h.Key, command...)
}

// ListSHAs returns the SHAs of the bodies in h, sorted.
func (h Hash) ListSHAs(ctx context.Context) ([]string, error) {
	reply, err := h.runCommand(ctx, "HKEYS")
	shas := slices.DeleteFunc(redisclient.ParseStrings(reply), func(field string) bool {
		normalized, isValid := NormalizeSHA([]byte(field))
		return !isValid || normalized != field
	})
	slices.Sort(shas)
	return shas, err
}

// readBody returns the body with sha, or errCorrupt.
func (h Hash) readBody(ctx context.Context, sha string) ([]byte, error) {
	reply, err := h.runCommand(ctx, "HGET", sha)
	if err != nil && !redisclient.HasCode(err, "WRONGTYPE") {
		return nil, err
	}
	if body := resp.Text(reply); !resp.IsNull(reply) && scripts.SHA(body) == sha {
		return body, nil
	}
	return nil, errCorrupt
}

// readMetadata returns the store's header and the metadata of each of shas, as of one moment. A key of another type
// counts as absent.
func (h Hash) readMetadata(ctx context.Context, shas []string) (header, []metadata, error) {
	fields, found := slices.Clone(headerFields), make([]metadata, len(shas))
	for _, sha := range shas {
		fields = append(fields, "meta:"+sha)
	}
	reply, err := h.runCommand(ctx, "HMGET", fields...)
	if redisclient.HasCode(err, "WRONGTYPE") {
		return header{}, found, nil
	} else if err != nil {
		return header{}, nil, err
	}
	values := parseValues(reply)
	if len(values) != len(fields) {
		return header{}, nil, fmt.Errorf("unexpected reply %.40q to HMGET of %s", reply, h.Key)
	}
	for index, value := range values[len(headerFields):] {
		found[index] = parseMetadata(value)
	}
	return parseHeader(values), found, nil
}

// memoryPolicy says what an update does on a node that is over maxmemory. updateScript takes these values.
type memoryPolicy string

const (
	ignoreMaxMemory memoryPolicy = ""
	obeyMaxMemory   memoryPolicy = "obey"
	// limitOverrun fails with OOM beyond maxOverrunBytes.
	limitOverrun memoryPolicy = "limit"
)

// update is one operation of updateScript on the store.
type update struct {
	operation string
	arguments []string
	policy    memoryPolicy
	// lostAt, unless it is zero, is when the caller found that the store had lost scripts.
	lostAt time.Time
}

func formatAge(since time.Time) string {
	return strconv.FormatInt(time.Since(since).Microseconds(), 10)
}

// newPutUpdate returns the update that stores items.
func newPutUpdate(items []scripts.StoreItem, policy memoryPolicy) update {
	u := update{operation: "put", policy: policy, arguments: []string{strconv.Itoa(maxOverrunBytes)}}
	for _, limit := range tierLimits[scripts.TierEvaluated:] {
		u.arguments = append(u.arguments, strconv.FormatInt(limit.Count, 10), strconv.FormatInt(limit.Bytes, 10))
	}
	for _, item := range items {
		u.arguments = append(u.arguments, string(item.SHA), strconv.Itoa(int(item.Tier)), formatAge(item.RegisteredAt), string(item.Body))
	}
	return u
}

// applyUpdate runs u for a caller that has applied the flush flushStamp, and returns the resulting header. It also adds
// the store to the index of reserved keys.
func (h Hash) applyUpdate(ctx context.Context, u update, flushStamp int64) (result header, err error) {
	script, lossAge := updateScript, ""
	if u.policy != obeyMaxMemory {
		script = allowOOM + updateScript
	}
	if !u.lostAt.IsZero() {
		lossAge = formatAge(u.lostAt)
	}
	batch := redisclient.Batch{Idempotent: true}
	batch.AddCommand(recordstore.MigrationIndexKey, "EVAL", indexScript, "1", recordstore.MigrationIndexKey, h.Key)
	batch.AddCommand(h.Key, append([]string{"EVAL", script, "1", h.Key, u.operation, strconv.FormatInt(flushStamp, 10), lossAge, string(u.policy)}, u.arguments...)...)
	err = h.Router.Run(ctx, &batch, func(index int, reply []byte) error {
		if index == 0 { // updateScript reports the same causes, and a poll repairs the index
			return nil
		} else if resp.IsError(reply) {
			return redisclient.ParseError(reply)
		}
		values := parseValues(reply)
		if len(values) != len(headerFields) {
			return fmt.Errorf("unexpected reply %.40q to an update of %s", reply, h.Key)
		}
		result = parseHeader(values)
		return nil
	})
	return result, err
}

// checkPermissions returns an error that redisclient.IsDenied accepts if the user may not use the store. It writes nothing.
func (h Hash) checkPermissions(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	_, err := h.Router.DoIdempotent(ctx, h.Key, "EVAL", updateScript, "1", h.Key, "check")
	return err
}

// Inspect returns how much the store of the cluster with shards holds, if the user of config may use it.
func Inspect(ctx context.Context, config redisclient.Config, shards []*redisclient.Shard) (Usage, error) {
	ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	router := recordstore.NewRouter(config, func() []*redisclient.Shard { return shards })
	defer router.CloseIdle()
	h := Hash{Router: router, Key: recordstore.ScriptStoreKey}
	if err := h.checkPermissions(ctx); err != nil {
		return Usage{}, err
	}
	current, _, err := h.readMetadata(ctx, nil)
	return current.usage, err
}
