package config

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

const environmentPrefix = "SLOTWISE_"

// rawSetting is one setting from the environment or the file, not yet parsed.
type rawSetting struct {
	name   string // of the flag
	origin string // where the user set it: "SLOTWISE_WORKERS" or "slotwise.yaml:3: workers"
	values []string
}

// settingMerger sets the flags of the chosen command from sources of lower precedence than the command line.
type settingMerger struct {
	known   map[string]*kong.Flag // flags of serve and status; all commands may share a file
	active  map[string]*kong.Flag // flags of the chosen command
	origins map[string]string     // where each setting that has been given came from
}

// fileSettings is the settings of a command that embeds File, and so also reads the environment and a YAML file.
type fileSettings interface {
	getConfigPath() string
	// resolveSettings validates the settings against each other, and computes the derived ones.
	resolveSettings() error
}

// mergeAndResolve sets the flags that the command line omitted from environment and then from the YAML file, validates
// each value, and resolves settings. An error names the origin of the invalid setting.
func mergeAndResolve(parsed *kong.Context, environment []string, settings fileSettings) error {
	m := newSettingMerger(parsed)
	if err := m.applySettings(readEnvironmentEntries(environment)); err != nil {
		return err
	}
	if path := settings.getConfigPath(); path != "" {
		entries, err := readFileEntries(path)
		if err != nil {
			return err
		}
		if err := m.applySettings(entries); err != nil {
			return err
		}
	}
	for _, flag := range parsed.Selected().Flags {
		if err := checkValue(flag, flag.Target); err != nil {
			return fmt.Errorf("--%s: %w", flag.Name, err)
		}
	}
	if serve, ok := settings.(*Serve); ok {
		if err := serve.Clients.checkPasswordVariables(environment); err != nil {
			return err
		}
	}
	err := settings.resolveSettings()
	if invalid, ok := errors.AsType[*settingError](err); ok {
		return fmt.Errorf("%s: %s", cmp.Or(m.origins[invalid.name], "--"+invalid.name), invalid.problem)
	}
	return err
}

func newSettingMerger(parsed *kong.Context) *settingMerger {
	m := &settingMerger{map[string]*kong.Flag{}, map[string]*kong.Flag{}, map[string]string{}}
	for _, command := range parsed.Model.Children {
		for _, flag := range command.Flags {
			if command.Name == "serve" || command.Name == "status" {
				m.known[flag.Name] = flag
			}
		}
	}
	for _, flag := range parsed.Selected().Flags {
		m.active[flag.Name] = flag
	}
	for _, element := range parsed.Path {
		if element.Flag != nil {
			m.origins[element.Flag.Name] = "--" + element.Flag.Name
		}
	}
	return m
}

// applySettings sets each flag in entries that no source of higher precedence has set. It validates overridden entries
// too, so that an invalid value is reported before its override is removed.
func (m *settingMerger) applySettings(entries []rawSetting) error {
	for _, entry := range entries {
		flag := m.known[entry.name]
		if flag == nil {
			return fmt.Errorf("%s: unknown setting; slotwise serve --help lists them", entry.origin)
		}
		value, err := decodeValues(flag, entry.values)
		if err != nil {
			return fmt.Errorf("%s: %w", entry.origin, err)
		}
		if _, given := m.origins[entry.name]; !given && m.active[entry.name] != nil {
			m.active[entry.name].Target.Set(value)
			m.origins[entry.name] = entry.origin
		}
	}
	return nil
}

// decodeValues parses texts as the command line would.
func decodeValues(flag *kong.Flag, texts []string) (reflect.Value, error) {
	value := reflect.New(flag.Target.Type()).Elem()
	if len(texts) != 1 && !flag.IsSlice() {
		return value, errors.New("takes one value, not a list")
	}
	for _, text := range texts {
		scanner := kong.ScanFromTokens(kong.Token{Type: kong.FlagValueToken, Value: text})
		if err := flag.Mapper.Decode(&kong.DecodeContext{Value: flag.Value, Scan: scanner}, value); err != nil {
			return value, err
		}
	}
	return value, cmp.Or(checkNotEmpty(flag, value), checkValue(flag, value))
}

// checkNotEmpty rejects an empty value for a flag with the tag "nonempty", which says what an empty value would mean.
func checkNotEmpty(flag *kong.Flag, value reflect.Value) error {
	if flag.Tag.Has("nonempty") && value.IsZero() {
		return fmt.Errorf("is empty, which would mean %s; give it a value, or remove it", flag.Tag.Get("nonempty"))
	}
	return nil
}

// checkValue enforces enums, and that a number is positive unless its flag has the tag "zero".
func checkValue(flag *kong.Flag, value reflect.Value) error {
	switch {
	case flag.Enum != "" && !flag.EnumMap()[value.String()]:
		return fmt.Errorf("must be one of %s", strings.Join(flag.EnumSlice(), ", "))
	case !value.CanInt():
		return nil
	case value.Int() <= 0 && !flag.Tag.Has("zero"):
		return errors.New("must be more than zero")
	case value.Int() < 0:
		return errors.New("must not be negative")
	}
	return nil
}

// serviceLinkPattern matches the variables that Kubernetes injects for a Service whose name is or starts with slotwise.
var serviceLinkPattern = regexp.MustCompile(`_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)$`)

// checkPasswordVariables rejects an empty variable for the client password if counting it as unset would let clients
// run as the control user without a password.
func (c *Clients) checkPasswordVariables(environment []string) error {
	if !c.LendCredentials || c.Password != "" || c.PasswordFile != "" {
		return nil
	}
	for _, assignment := range environment {
		variable, _, _ := strings.Cut(assignment, "=")
		if variable == environmentPrefix+"CLIENT_PASSWORD" || variable == environmentPrefix+"CLIENT_PASSWORD_FILE" {
			return fmt.Errorf("%s: is empty, so clients would run as the control user without a password; give it a value, or unset it", variable)
		}
	}
	return nil
}

// readEnvironmentEntries returns the settings in SLOTWISE_* variables. It treats an empty variable as unset, since
// templates often leave variables empty.
func readEnvironmentEntries(environment []string) []rawSetting {
	var entries []rawSetting
	for _, assignment := range slices.Sorted(slices.Values(environment)) {
		variable, value, _ := strings.Cut(assignment, "=")
		// A variable made from a file often keeps that file's line ending.
		value = strings.TrimRight(value, "\r\n")
		name, hasPrefix := strings.CutPrefix(variable, environmentPrefix)
		if hasPrefix && value != "" && !serviceLinkPattern.MatchString(variable) {
			values := []string{value}
			if name == "KEY_RULE" { // a rule can hold a comma, but no line ending
				values = strings.FieldsFunc(value, func(r rune) bool { return r == '\r' || r == '\n' })
			}
			entries = append(entries, rawSetting{strings.ToLower(strings.ReplaceAll(name, "_", "-")), variable, values})
		}
	}
	return entries
}
