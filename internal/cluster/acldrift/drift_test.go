package acldrift

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyDifferencesThatGrantSomethingAreDrift(t *testing.T) {
	for _, c := range []struct {
		first, second string
		isDrift       bool
	}{
		{"on #1 #2 ~a ~b &c +@all", "on sanitize-payload #2 #1 ~b ~a resetchannels &c alldbs +@all", false},
		{"on -@all +info +cluster -cluster|reset +get", "on -@all +get +cluster -cluster|reset +info", false},
		{"on -@all +@read +@write (~a +get) (~b +set)", "on -@all +@write +@read (~b +set) (~a +get)", false},
		{"on #1 +@all", "on #2 +@all", true},
		{"on +@all", "off +@all", true},
		{"on db=0 +@all", "on +@all", true},
		{"on -@all +@read -@hash", "on -@all -@hash +@read", true},
		{"on -@all +@read -get", "on -@all -get +@read", true},
		{"on (~a +get) (~b +set)", "on (~a +set) (~b +get)", true},
	} {
		report := compareUsers([]nodeUsers{
			{address: "a", users: ParseUsers([]string{"user u " + c.first}, nil)},
			{address: "b", users: ParseUsers([]string{"user u " + c.second}, nil)},
		})
		require.Equal(t, c.isDrift, len(report.Drift) > 0, "%s | %s", c.first, c.second)
	}
}

func TestUnreadNodeIsNotMissingAUser(t *testing.T) {
	report := compareUsers([]nodeUsers{
		{address: "a", users: ParseUsers([]string{"user default on", "user u on"}, nil)},
		{address: "b", users: ParseUsers([]string{"user default on"}, nil)},
		{address: "c", isDenied: true},
	})
	require.Equal(t, Report{Drift: []Drift{{"u", []string{"b"}, [][]string{{"a"}}}}, Unchecked: []string{"c"}, IsDenied: true}, report)
}

func FuzzParseUsers(f *testing.F) {
	f.Add("user u on + - (~a +@) ()")
	f.Fuzz(func(t *testing.T, line string) { require.Len(t, ParseUsers([]string{line}, nil), 1) })
}
