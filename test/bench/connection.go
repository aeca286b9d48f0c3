//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/test/harness"
)

// connection is a client that validates and discards replies, so that large replies cost it little CPU.
type connection struct {
	net.Conn
	reader *bufio.Reader
}

// dialConnection returns a connection that has ctx's deadline, and is closed when ctx ends.
func (t target) dialConnection(ctx context.Context) (*connection, error) {
	dial, network := new(net.Dialer).DialContext, "tcp"
	switch t.transport {
	case overUnix:
		network = "unix"
	case overTLS:
		certificate, err := os.ReadFile(t.tlsFiles.CA)
		if err != nil {
			return nil, err
		}
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(certificate)
		dial = (&tls.Dialer{Config: &tls.Config{RootCAs: roots}}).DialContext
	}
	socket, err := dial(ctx, network, t.address)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	deadline, _ := ctx.Deadline()
	return &connection{Conn: socket, reader: bufio.NewReaderSize(socket, 64<<10)}, socket.SetDeadline(deadline)
}

// runCommands runs commands on a new connection, and fails if any gets an error.
func (t target) runCommands(ctx context.Context, commands ...[]string) error {
	ctx, cancel := context.WithTimeout(ctx, operationTimeout)
	defer cancel()
	c, err := t.dialConnection(ctx)
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(commands, 64) {
		if err := c.roundTrip(encodeCommands(batch...)); err != nil {
			return err
		}
	}
	return nil
}

// encodedPipeline is the RESP frames of count commands.
type encodedPipeline struct {
	data  []byte
	count int
}

func encodeCommands(commands ...[]string) encodedPipeline {
	return encodedPipeline{data: []byte(harness.EncodePipeline(commands...)), count: len(commands)}
}

func (c *connection) roundTrip(f encodedPipeline) error {
	if _, err := c.Write(f.data); err != nil {
		return err
	}
	return c.discardReplies(f.count)
}

// discardReplies reads count replies. It fails on an error reply at any depth, and on a null array. Of RESP3, it
// reads only maps and pushes.
func (c *connection) discardReplies(count int) error {
	for ; count > 0; count-- {
		line, err := c.reader.ReadSlice('\n')
		if err != nil {
			return err
		}
		kind, text := harness.Kind(line[0]), bytes.TrimSpace(line[1:])
		if kind == harness.Error {
			return errors.New(string(text))
		}
		if kind == harness.Status || kind == harness.Integer {
			continue
		}
		switch length, err := strconv.Atoi(string(text)); {
		case err != nil || !slices.Contains([]harness.Kind{harness.Bulk, harness.Array, harness.Map, harness.Push}, kind):
			return fmt.Errorf("malformed reply %q", line)
		case kind == harness.Array && length < 0:
			return errors.New("a transaction was aborted or a blocking command timed out")
		case kind == harness.Array || kind == harness.Push:
			count += length
		case kind == harness.Map:
			count += 2 * length
		case length >= 0:
			if _, err := c.reader.Discard(length + len("\r\n")); err != nil {
				return err
			}
		}
	}
	return nil
}
