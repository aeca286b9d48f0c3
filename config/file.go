package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v4"
)

const maxFileSize = 4 * MiB

// settingNamePattern matches keys that are safe to quote in an error. Any other key may be a line with a password in
// it.
var settingNamePattern = regexp.MustCompile(`^[\w.-]{1,64}$`)

// readFileEntries returns the settings in the YAML file at path. The YAML decoder handles BOMs, UTF-16 and CRLF.
func readFileEntries(path string) ([]rawSetting, error) {
	root, err := readDocument(path)
	if err != nil || root == nil {
		return nil, err
	}
	if root.Kind != yaml.MappingNode {
		return nil, fmt.Errorf("%s:%d: expected lines of the form \"name: value\"", path, root.Line)
	}
	var entries []rawSetting
	lines := map[string]int{}
	for i := 0; i+1 < len(root.Content); i += 2 {
		key := root.Content[i]
		if key.Kind != yaml.ScalarNode || !settingNamePattern.MatchString(key.Value) {
			return nil, fmt.Errorf("%s:%d: expected a setting's name, a colon and a space", path, key.Line)
		}
		origin := fmt.Sprintf("%s:%d: %s", path, key.Line, key.Value)
		if first, repeated := lines[key.Value]; repeated {
			return nil, fmt.Errorf("%s: already set on line %d", origin, first)
		}
		lines[key.Value] = key.Line
		if key.Value == "config" {
			return nil, fmt.Errorf("%s: one file cannot name another", origin)
		}
		values, err := readScalars(root.Content[i+1])
		if err != nil {
			return nil, fmt.Errorf("%s: %w", origin, err)
		}
		entries = append(entries, rawSetting{key.Value, origin, values})
	}
	return entries, nil
}

// readDocument returns the file's one document, or nil if it has none.
func readDocument(path string) (*yaml.Node, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("config: %w", err)
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(file, int64(maxFileSize)+1))
	switch {
	case err != nil:
		return nil, fmt.Errorf("config: %w", err)
	case len(content) > int(maxFileSize):
		return nil, fmt.Errorf("%s: larger than %d MiB", path, maxFileSize/MiB)
	}
	root, err := parseDocument(path, content)
	return root, cmp.Or(checkCharacters(path, content, err != nil), err)
}

// parseDocument is readDocument for the content of the file at path.
func parseDocument(path string, content []byte) (*yaml.Node, error) {
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, formatSyntaxError(path, err)
		case len(document.Content) == 0 || document.Content[0].ShortTag() == "!!null":
			continue
		case root != nil:
			return nil, fmt.Errorf("%s:%d: a second YAML document; keep all settings in one", path, document.Line)
		}
		root = document.Content[0]
	}
}

// formatSyntaxError prefixes a YAML error with path and the line number, and omits any value that it quotes.
func formatSyntaxError(path string, err error) error {
	failure, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return fmt.Errorf("%s: %w", path, err)
	}
	message := failure.Message
	if strings.Contains(message, "anchor") {
		message = "a value that starts with * or & needs quotes" // the original message quotes that value
	}
	if failure.Mark.Line == 0 {
		return fmt.Errorf("%s: %s", path, message)
	}
	return fmt.Errorf("%s:%d: %s", path, failure.Mark.Line, message)
}

// readScalars returns the text of a value, or of each item of a list, exactly as written: YAML's own typing would turn
// the password 0123 into a number.
func readScalars(node *yaml.Node) ([]string, error) {
	items := []*yaml.Node{node}
	if node.Kind == yaml.SequenceNode {
		items = node.Content
	}
	texts := make([]string, len(items))
	for i, item := range items {
		if item.Kind == yaml.AliasNode {
			item = item.Alias
		}
		switch {
		case item.Kind != yaml.ScalarNode:
			return nil, errors.New("expected a value or a list of values; put quotes around one that has brackets or braces")
		case item.Style&yaml.TaggedStyle != 0:
			return nil, errors.New("a value that starts with ! needs quotes")
		case item.ShortTag() == "!!null":
			return nil, errors.New("has no value; put quotes around one that starts with # or &")
		}
		texts[i] = strings.TrimRight(item.Value, "\n")
	}
	return texts, nil
}
