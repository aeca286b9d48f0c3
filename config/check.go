package config

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"
)

const maxShards = 1000

// Check holds the settings of the check command. They come from the command line alone, so that no variable meant for
// serve makes check monitor a server.
type Check struct {
	Paths        []string   `arg:"" optional:"" name:"path" help:"Lua files, and directories of them."`
	KeyMapping   KeyMapping `embed:""`
	CrossSlot    string     `default:"safe" enum:"reject, safe, split" help:"The --cross-slot mode of the planned proxy: ${enum}."`
	JSON         bool       `help:"Print JSON instead of text."`
	AllowUnknown bool       `help:"Exit with 0 even if something cannot be classified."`

	Source   Source        `embed:"" group:"Traffic"`
	Duration time.Duration `group:"Traffic" default:"30s" help:"How long to run MONITOR on the source, which slows the source."`
	Memory   Size          `group:"Traffic" default:"128MiB" help:"Stop monitoring when the recorded keys use this much memory."`
	Shards   int           `group:"Traffic" default:"3" help:"Shards of the planned cluster."`
}

// AfterApply implements kong's hook, by checking the settings against each other.
func (c *Check) AfterApply() error {
	if len(c.Paths) == 0 && !c.Source.IsSet() {
		return errors.New("nothing to check: give Lua files or directories, or --source with the address of a server")
	}
	// An error about such a path would show the password in it.
	if slices.ContainsFunc(c.Paths, func(path string) bool { return strings.Contains(path, "://") }) {
		return errors.New("a URL is given as a path; put --source before it")
	}
	return cmp.Or(
		c.KeyMapping.resolveSettings(),
		rejectIf(c.Duration <= 0, "duration", "must be above zero"),
		rejectIf(c.Memory <= 0, "memory", "must be above zero"),
		rejectIf(c.Shards < 1 || c.Shards > maxShards, "shards", "must be from 1 to 1000"),
		c.Source.validateSettings(),
	)
}
