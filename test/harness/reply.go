package harness

import (
	"bufio"
	"fmt"
	"io"
	"strconv"
	"strings"
)

// Kind is the first byte of a RESP2 or RESP3 value.
type Kind byte

// The kinds of value.
const (
	Status    Kind = '+'
	Error     Kind = '-'
	Integer   Kind = ':'
	Bulk      Kind = '$'
	Array     Kind = '*'
	Null      Kind = '_'
	Boolean   Kind = '#'
	Double    Kind = ','
	BigNumber Kind = '('
	BulkError Kind = '!'
	Verbatim  Kind = '='
	Map       Kind = '%'
	Set       Kind = '~'
	Push      Kind = '>'
	Attribute Kind = '|'
)

// Reply is one RESP value. Its parser shares no code with the proxy's, so that it is an independent oracle.
type Reply struct {
	// Raw is the exact bytes received, including any preceding attribute.
	Raw  string
	Kind Kind
	// Text is the content of anything but an aggregate: "OK", "ERR ...", "42".
	Text string
	// Int is the value of an Integer.
	Int int64
	// Elements is the content of an aggregate. A Map's keys and values alternate.
	Elements []Reply
	// Nil is true for the nulls of both protocols.
	Nil bool
}

// IsError reports whether the reply is an error of either kind.
func (r Reply) IsError() bool { return r.Kind == Error || r.Kind == BulkError }

// Strings returns the String of each element.
func (r Reply) Strings() []string { return FormatReplies(r.Elements) }

// FormatReplies returns the String of each reply.
func FormatReplies(replies []Reply) []string {
	texts := make([]string, len(replies))
	for i, reply := range replies {
		texts[i] = reply.String()
	}
	return texts
}

// String formats the reply for comparisons, as in: OK, 42, (nil), [a [b c]], (error) ERR syntax error.
func (r Reply) String() string {
	switch {
	case r.Nil:
		return "(nil)"
	case r.IsError():
		return "(error) " + r.Text
	case r.Elements != nil:
		return "[" + strings.Join(r.Strings(), " ") + "]"
	default:
		return r.Text
	}
}

// EncodeCommand returns the RESP frame of command.
func EncodeCommand(command ...string) string { return EncodePipeline(command) }

// EncodePipeline returns the concatenated RESP frames of commands.
func EncodePipeline(commands ...[]string) string {
	var frames strings.Builder
	for _, command := range commands {
		fmt.Fprintf(&frames, "*%d\r\n", len(command))
		for _, argument := range command {
			fmt.Fprintf(&frames, "$%d\r\n%s\r\n", len(argument), argument)
		}
	}
	return frames.String()
}

// ReadReply reads one value. It also reads a command, which is an Array.
func ReadReply(reader *bufio.Reader) (Reply, error) {
	line, err := reader.ReadString('\n')
	if err != nil {
		return Reply{Raw: line}, err
	}
	header, ok := strings.CutSuffix(line, "\r\n")
	if !ok || header == "" {
		return Reply{Raw: line}, fmt.Errorf("malformed line %q", line)
	}
	r := Reply{Raw: line, Kind: Kind(header[0])}
	switch r.Kind {
	case Status, Error, Boolean, Double, BigNumber, Null:
		r.Text, r.Nil = header[1:], r.Kind == Null
		return r, nil
	case Integer:
		r.Text = header[1:]
		r.Int, err = strconv.ParseInt(r.Text, 10, 64)
		return r, err
	}
	length, err := strconv.ParseInt(header[1:], 10, 32)
	switch {
	case err != nil || length < -1:
		err = fmt.Errorf("malformed header %q", line)
	case length == -1:
		r.Nil = true
	default:
		err = r.readBody(reader, length)
	}
	return r, err
}

func (r *Reply) readBody(reader *bufio.Reader, length int64) error {
	switch r.Kind {
	case Bulk, BulkError, Verbatim:
		return r.readText(reader, length)
	case Array, Set, Push:
		return r.readElements(reader, length)
	case Map:
		return r.readElements(reader, 2*length)
	case Attribute:
		if err := r.readElements(reader, 2*length+1); err != nil {
			return err
		}
		raw := r.Raw
		*r = r.Elements[2*length]
		r.Raw = raw
		return nil
	default:
		return fmt.Errorf("unknown kind of value %q", r.Raw)
	}
}

func (r *Reply) readText(reader *bufio.Reader, length int64) error {
	var raw strings.Builder
	start := len(r.Raw)
	raw.WriteString(r.Raw)
	_, err := io.CopyN(&raw, reader, length+2)
	if r.Raw = raw.String(); err != nil {
		return err
	}
	var ok bool
	if r.Text, ok = strings.CutSuffix(r.Raw[start:], "\r\n"); !ok {
		return fmt.Errorf("a string of %d bytes does not end in CRLF", length)
	}
	return nil
}

func (r *Reply) readElements(reader *bufio.Reader, count int64) error {
	var raw strings.Builder
	raw.WriteString(r.Raw)
	defer func() { r.Raw = raw.String() }()
	r.Elements = []Reply{}
	for range count {
		element, err := ReadReply(reader)
		raw.WriteString(element.Raw)
		if err != nil {
			return err
		}
		r.Elements = append(r.Elements, element)
	}
	return nil
}
