package resp

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseRetryableMatchesWholeMessages(t *testing.T) {
	for text, expected := range map[string]RetryableError{
		"MOVED 3999 127.0.0.1:7000": {Cause: Moved, Slot: 3999, Host: "127.0.0.1", Port: "7000"},
		"ASK 16383 node.example:1":  {Cause: Ask, Slot: 16383, Host: "node.example", Port: "1"},
		"MOVED 0 :7000":             {Cause: Moved, Port: "7000"},
		"MOVED 0 ?:7000":            {Cause: Moved, Port: "7000"},
		"MOVED 0 ::1:7000":          {Cause: Moved, Host: "::1", Port: "7000"},
		"MOVED 0 [::1]:7000":        {Cause: Moved, Host: "::1", Port: "7000"},
		"TRYAGAIN Multiple keys request during rehashing of slot": {Cause: TryAgain},
		"LOADING Redis is loading the dataset in memory":          {Cause: Unavailable},
		"CLUSTERDOWN The cluster is down":                         {Cause: Unavailable},
		"NOSCRIPT No matching script. Please use EVAL.":           {Cause: NoScript},
		"NOSCRIPT No matching script.":                            {Cause: NoScript},
		"ERR Function not found":                                  {Cause: NoFunction},

		"MOVED 16384 127.0.0.1:7000": {},
		"MOVED -1 127.0.0.1:7000":    {},
		"MOVED 1 127.0.0.1":          {},
		"MOVED":                      {},
		"ASKING 1 127.0.0.1:7000":    {},
		"TRYAGAIN later":             {},
		"":                           {},
	} {
		require.Equal(t, expected, ParseRetryable(Error(text)), text)
		require.Zero(t, ParseRetryable(Error(text+" script: on @user_script:1.")), "raised by a script: %s", text)
		require.Zero(t, ParseRetryable(Bulk(text)), "a value: %s", text)
	}
}
