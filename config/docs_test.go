package config

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestManualListsEverySetting(t *testing.T) {
	manual, err := os.ReadFile("../docs/configuration.md")
	require.NoError(t, err)
	parser, err := newParser(new(CommandLine))
	require.NoError(t, err)
	var rows []string
	for _, command := range parser.Model.Children {
		for _, flag := range command.Flags {
			require.NotRegexp(t, serviceLinkPattern, "_"+strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_")),
				"the variable of this flag would be taken for one of Kubernetes")
			if command.Name == "serve" && !flag.Hidden {
				rows = append(rows, fmt.Sprintf("| `%s` | %s | %s |", flag.Name, flag.Default, flag.Help))
			}
		}
	}
	require.ElementsMatch(t, rows, regexp.MustCompile("(?m)^\\| `[a-z-]+` \\|.*\\|").FindAllString(string(manual), -1))

	example := regexp.MustCompile("(?s)```yaml(.*?)```").FindSubmatch(manual)
	_, err = parseSettings(t, "serve", "", string(example[1]))
	require.NoError(t, err)
}
