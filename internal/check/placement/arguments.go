package placement

import (
	"bytes"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
)

// GetKeyspacePattern returns the glob pattern of the keys that command covers in one database. It reports false for a
// command that covers no keyspace, and for FLUSHALL.
func GetKeyspacePattern(command *commands.Command, args [][]byte) (string, bool) {
	switch {
	case command.Name == "keys" && len(args) > 1:
		return string(args[1]), true
	case command.Name == "dbsize", command.Name == "randomkey", command.Name == "flushdb":
		return "*", true
	case command.Name == "scan":
		if patterns := getOptionValues(args, 2, "match"); len(patterns) > 0 {
			return patterns[len(patterns)-1], true
		}
		return "*", true
	}
	return "", command.Name == "keys"
}

// SortVersionMessage describes a SORT for which GetSortPatterns reports needsNewServer.
const SortVersionMessage = "a Redis 7.0 cluster rejects every BY pattern and GET option of SORT; Redis 8 and Valkey 9 accept them"

// GetSortPatterns returns the BY and GET patterns of SORT that must be in the slot of the sorted key. needsNewServer is
// also true for "GET #", which has no slot.
func GetSortPatterns(command *commands.Command, args [][]byte) (patterns []string, needsNewServer bool) {
	if command.Finder() != commands.SortOptions {
		return nil, false
	}
	for i := 2; i+1 < len(args); i++ {
		option, value := strings.ToLower(string(args[i])), string(args[i+1])
		if option == "by" && strings.Contains(value, "*") || option == "get" && value != "#" {
			patterns = append(patterns, value)
		}
		if option == "by" || option == "get" || option == "store" {
			i++
		}
		needsNewServer = needsNewServer || option == "get" || patterns != nil
	}
	return patterns, needsNewServer
}

// GetTargetDatabase returns the database argument of SELECT, MOVE or COPY.
func GetTargetDatabase(command *commands.Command, args [][]byte) (string, bool) {
	switch {
	case command.Name == "select" && len(args) == 2, command.Name == "move" && len(args) == 3:
		return string(args[len(args)-1]), true
	case command.Name == "copy":
		if numbers := getOptionValues(args, 3, "db"); len(numbers) > 0 {
			return numbers[len(numbers)-1], true
		}
	}
	return "", false
}

// getOptionValues returns the argument after each occurrence of option in args[first:].
func getOptionValues(args [][]byte, first int, option string) []string {
	var found []string
	for i := first; i+1 < len(args); i++ {
		if bytes.EqualFold(args[i], []byte(option)) {
			i++
			found = append(found, string(args[i]))
		}
	}
	return found
}
