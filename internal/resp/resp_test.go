package resp

import (
	"bytes"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

var testLimits = Limits{MaxBulk: 1 << 20}

// parseAll feeds input in pieces that end at the given offsets and at its end.
func parseAll(input []byte, limits Limits, cuts ...int) (frames []string, err error) {
	var (
		parser  RequestParser
		request Request
		start   int
	)
	for _, end := range append(cuts, len(input)) {
		for {
			size, err := parser.Parse(bytes.Clone(input[start:end]), limits, &request)
			if err != nil {
				return frames, err
			}
			if size == 0 {
				break
			}
			start += size
			if len(request.Args) == 0 {
				continue
			}
			for i, arg := range request.Args {
				if !bytes.HasPrefix(request.Frame[request.Offset(i):], arg) {
					return nil, ProtocolError("wrong offset")
				}
			}
			if !bytes.Equal(request.Frame, AppendArgs(nil, request.Args)) {
				return nil, ProtocolError("frame is not canonical")
			}
			frames = append(frames, string(request.Frame))
		}
	}
	return frames, nil
}

func listByteOffsets(input []byte) (cuts []int) {
	for i := range input {
		cuts = append(cuts, i)
	}
	return cuts
}

var requestCases = []struct {
	input string
	args  []string
	err   string
}{
	{input: "*2\r\n$3\r\nGET\r\n$0\r\n\r\n", args: []string{"GET", ""}},
	{input: "*1\r\n$12\r\nab\r\ncd\r\nefgh\r\n", args: []string{"ab\r\ncd\r\nefgh"}},
	{input: "*3\r\n$10\r\n0123456789\r\n$100\r\n" + strings.Repeat("v", 100) + "\r\n$1\r\nx\r\n", args: []string{"0123456789", strings.Repeat("v", 100), "x"}},
	{input: "*0\r\n*-1\r\n\r\n \nPING\n", args: []string{"PING"}},
	{input: "set  \"a b\\x41\\n\\\"\" 'it\\'s\\n' x\"y\" \"\"\r\n", args: []string{"set", "a bA\n\"", "it's\\n", "xy", ""}},
	{input: "get \"a\r\n", err: "unbalanced quotes in request"},
	{input: "get 'a'b\r\n", err: "unbalanced quotes in request"},
	{input: "*x\r\n", err: "invalid multibulk length"},
	{input: "*01\r\n", err: "invalid multibulk length"},
	{input: "*3000000000\r\n", err: "invalid multibulk length"},
	{input: "*1\r\n:1\r\n", err: "expected '$', got ':'"},
	{input: "*1\r\n\r\n", err: "expected '$', got '\r'"},
	{input: "*1\r\n$-2\r\n", err: "invalid bulk length"},
	{input: "*1\r\n$01\r\na\r\n", err: "invalid bulk length"},
	{input: "*1\r\n$1\rxa\r\n", err: "invalid bulk length"},
	{input: "*1\r\n$1048577\r\n", err: "invalid bulk length"},
	{input: "*1\r\n$9223372036854775807\r\n", err: "invalid bulk length"},
	{input: "*1\r\n$1\r\nabc", err: "invalid CRLF in request"},
}

func TestRequestsAtEverySplit(t *testing.T) {
	for _, c := range requestCases {
		input := []byte(c.input)
		splits := [][]int{listByteOffsets(input)}
		for cut := range input {
			for second := cut; second < len(input); second++ {
				splits = append(splits, []int{cut, second})
			}
		}
		for _, cuts := range splits {
			frames, err := parseAll(input, testLimits, cuts...)
			if c.err != "" {
				require.Equal(t, ProtocolError(c.err), err, "%q cut at %v", input, cuts)
				continue
			}
			require.NoError(t, err, "%q", input)
			require.Equal(t, []string{string(Command(c.args...))}, frames, "%q cut at %v", input, cuts)
		}
	}
}

func TestRequestLimits(t *testing.T) {
	long := strings.Repeat("1", maxLineBytes+1)
	for input, expected := range map[string]ProtocolError{
		long:               "too big inline request",
		"*" + long:         "too big mbulk count string",
		"*1\r\n$" + long:   "too big bulk count string",
		"*11\r\n":          ErrUnauthenticatedCount,
		"*1\r\n$16385\r\n": ErrUnauthenticatedBulk,
	} {
		_, err := parseAll([]byte(input), Limits{MaxBulk: 1 << 20, Unauthenticated: true}, 3)
		require.Equal(t, expected, err)
	}
}

func FuzzRequestParser(f *testing.F) {
	for _, c := range requestCases {
		f.Add([]byte(c.input))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		whole, wholeErr := parseAll(input, testLimits)
		pieces, piecesErr := parseAll(input, testLimits, listByteOffsets(input)...)
		require.Equal(t, whole, pieces)
		require.Equal(t, wholeErr, piecesErr)
		require.NotContains(t, []error{ProtocolError("wrong offset"), ProtocolError("frame is not canonical")}, wholeErr)
	})
}

func FuzzShortArgumentsAgreeWithTheParser(f *testing.F) {
	for _, size := range []int{0, 9, 10, 99, 100, 259, 999, 1000} {
		f.Add(Command("a", strings.Repeat("v", size))[len("*2\r\n"):], uint8(1))
	}
	f.Fuzz(func(t *testing.T, rest []byte, extraArgs uint8) {
		count := 1 + int(extraArgs%4)
		prefix := append(AppendHeader(nil, '*', 1+count), Bulk("name")...)
		input := slices.Concat(prefix, rest)
		first, size := ParseShortArguments(input, len(prefix), count)

		var request Request
		parsedSize, err := new(RequestParser).Parse(input, Limits{MaxBulk: 999}, &request)
		require.Equal(t, parsedSize, size, err)
		if size > 0 {
			require.Equal(t, request.Args[1], first)
			require.Equal(t, AppendArgs(nil, request.Args), input[:size])
		}
	})
}

var replyCases = []string{
	"+OK\r\n", "-ERR a long line of text\r\n", ":-5\r\n", "$-1\r\n", "*-1\r\n", "$0\r\n\r\n", "$4\r\n\r\n\r\n\r\n", "*0\r\n",
	"_\r\n", ",1.5\r\n", "#t\r\n", "(12345678901234567890123\r\n", "=6\r\ntxt:hi\r\n", "!3\r\nERR\r\n",
	"%1\r\n+a\r\n~2\r\n:1\r\n*1\r\n$1\r\nx\r\n", ">2\r\n+message\r\n_\r\n", "*2\r\n|1\r\n+ttl\r\n:3\r\n:1\r\n:2\r\n",
}

func scanInPieces(input []byte, cuts ...int) (size int, err error) {
	var scanner ReplyScanner
	for _, end := range append(cuts, len(input)) {
		if size, err = scanner.Scan(input[:end]); size > 0 || err != nil {
			break
		}
	}
	return size, err
}

// scanWithRelease returns the size of the first reply, and discards the bytes that Release allows.
func scanWithRelease(input []byte, pieceSize int) int {
	var scanner ReplyScanner
	for start, end := 0, 0; end < len(input); {
		end = min(end+pieceSize, len(input))
		size, err := scanner.Scan(input[start:end])
		if err != nil {
			return 0
		}
		if size > 0 {
			return start + size
		}
		start += scanner.Release(end - start)
	}
	return 0
}

func TestRepliesAtEverySplit(t *testing.T) {
	for _, reply := range replyCases {
		input := []byte(reply + "+next\r\n")
		for cut := range input {
			size, err := scanInPieces(input, cut)
			require.NoError(t, err)
			require.Equal(t, len(reply), size, "%q cut at %d", reply, cut)
		}
	}
}

func FuzzReplyScanner(f *testing.F) {
	for _, reply := range append(replyCases, "$9223372036854775807\r\n", "*-2\r\n", "\n", "?\r\n") {
		f.Add([]byte(reply))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		size, err := scanInPieces(input)
		piecesSize, piecesErr := scanInPieces(input, listByteOffsets(input)...)
		require.Equal(t, size, piecesSize)
		require.Equal(t, err, piecesErr)
		for piece := 1; piece <= 7; piece += 2 {
			require.Equal(t, size, scanWithRelease(input, piece))
		}
		if size > 0 {
			reply := input[:size]
			_, frames := Contents(reply)
			require.Equal(t, string(frames), string(bytes.Join(Elements(reply), nil)))
			require.Less(t, len(Text(reply)), size)
		}
	})
}

func TestReaders(t *testing.T) {
	reply := []byte("%2\r\n$2\r\nid\r\n:7\r\n$4\r\ninfo\r\n=6\r\ntxt:hi\r\n")
	require.EqualValues(t, 7, Int(Field(reply, "id")))
	require.Equal(t, "hi", string(Text(Field(reply, "info"))))
	require.True(t, IsNull(Field(reply, "absent")))
	require.Empty(t, FieldText(reply, "absent"))
	require.Empty(t, Elements(Field(reply, "absent")))
	require.Zero(t, Int(Field(reply, "absent")))
	require.True(t, HasCode([]byte("-BUSY now\r\n"), "BUSY"))
	require.False(t, HasCode([]byte("-BUSYKEY now\r\n"), "BUSY"))
	require.Equal(t, "-ERR a  +OK\r\n", string(Error("ERR a\r\n+OK")))
}

func TestParseIntAcceptsOnlyCanonicalText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringMatching(`[-+ ]?(0|922337203685477580)?[0-9]{0,3}\.?`).Draw(t, "text")
		expected, err := strconv.ParseInt(text, 10, 64)
		actual, ok := ParseInt([]byte(text))
		require.Equal(t, err == nil && strconv.FormatInt(expected, 10) == text, ok)
		if ok {
			require.Equal(t, expected, actual)
		}
	})
}

func TestSpliceEqualsSet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		args := rapid.SliceOfN(rapid.SliceOfN(rapid.Byte(), 0, 120), 2, 5).Draw(t, "args")
		index, prefix := rapid.IntRange(1, len(args)-1).Draw(t, "index"), rapid.SliceOf(rapid.Byte()).Draw(t, "prefix")
		var from, actual, expected Request
		from.Set(args)
		spliced, prefixed := actual.Splice(from.Frame, from.End(index-1), from.Args[index], prefix)
		actual.Index(spliced)
		require.Equal(t, string(actual.Args[index]), string(prefixed))
		args[index] = append(prefix, args[index]...)
		expected.Set(args)
		require.Equal(t, expected.Frame, actual.Frame)
		require.Equal(t, expected.Args, actual.Args)
		for i := range args {
			require.Equal(t, expected.Offset(i), actual.Offset(i))
		}
	})
}
