package functiondump

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/localcluster"
)

const testMaxSize = 1 << 20

func appendComment(code string) (string, error) { return code + "\n-- rewritten", nil }

func TestServerRestoresRewrittenPayload(t *testing.T) {
	ctx := t.Context()
	node, err := localcluster.StartStandalone(ctx, localcluster.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { node.Close() })
	client := node.Client()
	// convert keeps, changes or removes a library.
	convert := func(code string) (string, error) {
		return []string{code, code + "\n-- rewritten", ""}[len(code)%3], nil
	}

	rapid.Check(t, func(t *rapid.T) {
		require.NoError(t, client.FunctionFlush(ctx).Err())
		require.NoError(t, client.ConfigSet(ctx, "rdbcompression", rapid.SampledFrom([]string{"yes", "no"}).Draw(t, "compression")).Err())
		var expected, actual []string
		for index := range rapid.IntRange(0, 3).Draw(t, "libraryCount") {
			comment := strings.Repeat(rapid.StringMatching(`[a-z]{0,40}`).Draw(t, "text"), rapid.IntRange(0, 1000).Draw(t, "repeatCount"))
			code := fmt.Sprintf("#!lua name=l%d\nredis.register_function('f%[1]d', function() end) --%s", index, comment)
			require.NoError(t, client.FunctionLoad(ctx, code).Err())
			if converted, _ := convert(code); converted != "" {
				expected = append(expected, converted)
			}
		}
		rewritten, err := Rewrite([]byte(client.FunctionDump(ctx).Val()), testMaxSize, convert)
		require.NoError(t, err)
		require.NoError(t, client.Do(ctx, "FUNCTION", "RESTORE", rewritten, "FLUSH").Err())
		for _, library := range client.FunctionList(ctx, redis.FunctionListQuery{WithCode: true}).Val() {
			actual = append(actual, library.Code)
		}
		require.ElementsMatch(t, expected, actual)
	})
}

func encodePayload(entries []byte) []byte {
	payload := append(slices.Clone(entries), 10, 0)
	return binary.LittleEndian.AppendUint64(payload, computeChecksum(payload))
}

func TestRewriteBoundsSizes(t *testing.T) {
	for name, entries := range map[string]string{
		"uncompressed library": "\xf5\xc3\x01\x81\xff\xff\xff\xff\xff\xff\xff\xffx",
		"rewritten payload":    strings.Repeat("\xf5\x01x", 3),
	} {
		_, err := Rewrite(encodePayload([]byte(entries)), 40, appendComment)
		require.ErrorIs(t, err, ErrTooLarge, name)
	}
}

func TestRewriteKeepsPayloadWithWrongChecksum(t *testing.T) {
	payload := encodePayload([]byte("\xf5\x01x"))
	payload[2] = 'y'
	rewritten, err := Rewrite(payload, testMaxSize, appendComment)
	require.NoError(t, err)
	require.Equal(t, payload, rewritten)
}

func FuzzRewrite(f *testing.F) {
	f.Add([]byte("\xf5\x01x\xf5\xc3\x05\x0b\x00a\xe0\x01\x00"))
	f.Add([]byte("\xf5\xc3\x02\x03\x20\x00"))
	f.Fuzz(func(t *testing.T, entries []byte) {
		payload := encodePayload(entries)
		rewritten, err := Rewrite(payload, testMaxSize, appendComment)
		if err != nil || slices.Equal(rewritten, payload) {
			return
		}
		libraryCount := 0
		_, err = Rewrite(rewritten, 2*testMaxSize, func(code string) (string, error) {
			libraryCount++
			require.True(t, strings.HasSuffix(code, "rewritten"))
			return code, nil
		})
		require.NoError(t, err)
		require.Positive(t, libraryCount)
	})
}
