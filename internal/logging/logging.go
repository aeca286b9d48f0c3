// Package logging builds the logger: readable on a terminal, JSON elsewhere, rate-limited, and with one line per entry
// whatever text a client sent.
package logging

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/term"

	"github.com/slotwise/slotwise/config"
	"github.com/slotwise/slotwise/internal/printable"
)

// maxRepeatsPerSecond is the rate limit of one message at one level; further repeats are dropped. So keep messages
// constant, and put variable data in fields.
const maxRepeatsPerSecond = 20

// New returns a logger that writes to output.
func New(settings config.Log, output *os.File) (*zap.Logger, error) {
	level, err := zapcore.ParseLevel(settings.Level)
	if err != nil {
		return nil, err
	}
	encoderConfig := zap.NewProductionEncoderConfig()
	encoderConfig.EncodeTime = zapcore.ISO8601TimeEncoder
	encoderConfig.EncodeDuration = zapcore.StringDurationEncoder
	encoder := zapcore.NewJSONEncoder(encoderConfig)
	if settings.Format == "console" || settings.Format == "auto" && term.IsTerminal(int(output.Fd())) {
		encoderConfig.EncodeLevel = zapcore.CapitalLevelEncoder
		encoderConfig.ConsoleSeparator = "  "
		encoder = zapcore.NewConsoleEncoder(encoderConfig)
	}
	core := zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(escapingWriter{output})), level)
	return zap.New(zapcore.NewSamplerWithOptions(core, time.Second, maxRepeatsPerSecond, 0)), nil
}

// escapingWriter writes each entry as one line, with JSON's escapes. zap leaves console messages
// unescaped, and passes C1 controls and direction overrides in both formats.
type escapingWriter struct{ output io.Writer }

func (e escapingWriter) Write(entry []byte) (int, error) {
	_, err := io.WriteString(e.output, printable.Escape(strings.TrimSuffix(string(entry), "\n"))+"\n")
	return len(entry), err
}

// Redis is a logger for go-redis, which otherwise prints to standard error in its own format. Its failures also come
// back as errors, so they are logged here only at the debug level.
type Redis struct{ Log *zap.Logger }

// Printf implements go-redis's logging interface.
func (r Redis) Printf(_ context.Context, format string, arguments ...any) {
	r.Log.Debug("go-redis", zap.String("detail", fmt.Sprintf(format, arguments...)))
}
