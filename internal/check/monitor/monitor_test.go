package monitor

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func newStringReader(text string) *Reader { return NewReader(bufio.NewReader(strings.NewReader(text))) }

func encodeLine(args [][]byte) string {
	var text strings.Builder
	text.WriteString("+1.5 [3 [::1]:5000]")
	for _, arg := range args {
		text.WriteString(` "`)
		for _, b := range arg {
			fmt.Fprintf(&text, `\x%02x`, b)
		}
		text.WriteString(`"`)
	}
	return text.String() + "\r\n"
}

func TestNextParsesLines(t *testing.T) {
	reader := newStringReader(`+1.25 [12 lua] "set" "" "a \"b\" \\ \r\n\t\a\b\xff"` + "\r\n" + `+2.0 [0 unix:/a b] "ping"` + "\r\n+OK\r\n")
	line, err := reader.Next()
	require.NoError(t, err)
	require.Equal(t, &Line{Seconds: 1.25, Database: 12, Client: ScriptClient, Args: [][]byte{[]byte("set"), {}, []byte("a \"b\" \\ \r\n\t\a\b\xff")}}, line)
	line, err = reader.Next()
	require.NoError(t, err)
	require.Equal(t, "unix:/a b", line.Client)
	_, err = reader.Next()
	require.Equal(t, io.EOF, err)
}

func TestMalformedLineErrorsOmitInput(t *testing.T) {
	for _, text := range []string{
		`-ERR "secret"`, `+1 [-1 a] "secret"`, `+1 [0 a] "secret"x`, `+1 [0 a] "secret\q00"`, `+1 [0 a] "secret\xzz"`,
		`+1 [0 a] "secret`, strings.Repeat("secret", 1000),
	} {
		_, err := newStringReader(text + "\r\n").Next()
		require.ErrorIs(t, err, ErrMalformed, text)
		require.NotContains(t, err.Error(), "secret")
	}
	_, err := newStringReader(`+1 [0 a] "get`).Next()
	require.Equal(t, io.ErrUnexpectedEOF, err)
}

func TestLargeCommandsAreBounded(t *testing.T) {
	value := ` "` + strings.Repeat("v", MaxArgumentBytes+1) + `"`
	reader := newStringReader(`+1 [0 a] "mset" "a"` + value + ` "b" "1"` + "\r\n" +
		`+1 [0 a] "rpush"` + strings.Repeat(value, MaxLineBytes/MaxArgumentBytes+1) + "\r\n" +
		`+1 [0 a] "del"` + strings.Repeat(` ""`, MaxArguments) + "\r\n")
	line, err := reader.Next()
	require.NoError(t, err)
	require.False(t, line.Incomplete)
	require.Len(t, line.Args[2], MaxArgumentBytes)
	require.Equal(t, "b", string(line.Args[3]))
	for range 2 {
		line, err = reader.Next()
		require.NoError(t, err)
		require.True(t, line.Incomplete)
		require.LessOrEqual(t, len(reader.text), MaxLineBytes)
	}
}

func TestArgumentsRoundTripWithOneByteReads(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		args := rapid.SliceOfN(rapid.SliceOf(rapid.Byte()), 1, 8).Draw(t, "args")
		line, err := NewReader(bufio.NewReader(iotest.OneByteReader(strings.NewReader(encodeLine(args))))).Next()
		require.NoError(t, err)
		require.Equal(t, "[::1]:5000", line.Client)
		require.Equal(t, encodeLine(args), encodeLine(line.Args))
	})
}

func FuzzReader(f *testing.F) {
	f.Add(`+1.5 [0 127.0.0.1:1] "set" "k" "\x00\n\""` + "\r\n+OK\r\n")
	f.Add(`+1 [9 lua] ""` + "\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		for reader := newStringReader(text); ; {
			line, err := reader.Next()
			if err != nil {
				return
			}
			require.NotEmpty(t, line.Args)
			require.GreaterOrEqual(t, line.Database, 0)
			again, err := newStringReader(encodeLine(line.Args)).Next()
			require.NoError(t, err)
			require.Equal(t, encodeLine(line.Args), encodeLine(again.Args))
		}
	})
}
