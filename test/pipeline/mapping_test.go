package pipeline_test

import (
	"strconv"

	"github.com/slotwise/slotwise/test/harness"
)

const shardCount = 3

// shardTags holds, for each shard, a tag that it owns both alone and after "item:".
var shardTags = findShardTags()

func findShardTags() (tags [shardCount]string) {
	// Shards own equal, ascending slot ranges.
	getShard := func(tag string) int { return int(harness.SlotOf(tag)) * shardCount / 16384 }
	for shard := range tags {
		for number := 0; tags[shard] == ""; number++ {
			if tag := "t" + strconv.Itoa(number); getShard(tag) == shard && getShard("item:"+tag) == shard {
				tags[shard] = tag
			}
		}
	}
	return tags
}

// keyMapping is a proxy configuration that determines stored key names, with client key names that it applies to.
type keyMapping struct {
	name string
	// configure prepares the cluster and returns the flags for `serve`.
	configure func(*harness.Cluster) []string
	// getPrefixes returns the client prefix of the keys with a tag, and what the proxy prepends to it.
	getPrefixes func(tag string) (client, stored string)
}

var noMapping = keyMapping{
	name:        "plain",
	configure:   func(*harness.Cluster) []string { return nil },
	getPrefixes: func(tag string) (string, string) { return "{" + tag + "}", "" },
}

var keyMappings = []keyMapping{
	noMapping,
	{
		// The namespace is not on shard 0, which serves PUBLISH.
		name:        "namespace",
		configure:   func(*harness.Cluster) []string { return []string{"--namespace", shardTags[1]} },
		getPrefixes: func(tag string) (string, string) { return tag + ":", "{" + shardTags[1] + "}" },
	},
	{
		name:        "rules",
		configure:   func(cluster *harness.Cluster) []string { return cluster.RegisterKeyRules("{item:*}:*") },
		getPrefixes: func(tag string) (string, string) { return "item:" + tag + ":", "{item:" + tag + "}" },
	},
}

// makeKey returns a client key name. Keys of one group share a slot, which is on
// the shard with that index, except that a namespace has all groups in one slot.
func (m keyMapping) makeKey(group int, name string) string {
	prefix, _ := m.getPrefixes(shardTags[group])
	return prefix + name
}

// makeStoredKey returns the name under which the cluster stores makeKey(group, name).
func (m keyMapping) makeStoredKey(group int, name string) string {
	clientPrefix, storedPrefix := m.getPrefixes(shardTags[group])
	return storedPrefix + clientPrefix + name
}
