package soak

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/test/harness"
)

// shortConnection is one short-lived client connection. Unlike harness.Conn it registers no cleanup function, because
// the test opens hundreds of thousands. After the first error, its methods do nothing.
type shortConnection struct {
	socket *net.TCPConn
	reader *bufio.Reader
	// key is not used by any concurrent connection.
	key string
	err error
}

// scenarios leave a connection in each state from which a client can disconnect.
var scenarios = map[string]func(*shortConnection){
	"silent": func(*shortConnection) {},
	"plain": func(c *shortConnection) {
		c.expectCommandReply("OK", "MSET", c.key, "a", c.key+":other", "b")
		c.expectCommandReply("[a b]", "MGET", c.key, c.key+":other")
		c.expectCommandReply("a", "EVAL", "return redis.call('GET', KEYS[1])", "1", c.key)
		c.expectCommandReply("OK", "QUIT")
	},
	"authenticated": func(c *shortConnection) {
		c.expectCommandReply("OK", "AUTH", user, password)
		c.expectCommandReply(user, "ACL", "WHOAMI")
		c.expectCommandReply("PONG", "PING")
	},
	"wrong password": func(c *shortConnection) { c.expectCommandReply("(error) WRONGPASS", "AUTH", user, c.key) },
	"blocked until timeout": func(c *shortConnection) {
		c.expectCommandReply("(nil)", "BLPOP", c.key+":empty", "0.001")
	},
	"blocked for ever": func(c *shortConnection) {
		c.writeRaw(harness.EncodeCommand("ECHO", "next") + harness.EncodeCommand("BLPOP", c.key+":empty", "0"))
		c.expectReply("next")
	},
	"subscribed": func(c *shortConnection) {
		c.expectCommandReply("[subscribe", "SUBSCRIBE", c.key)
		c.expectCommandReply("[ssubscribe", "SSUBSCRIBE", c.key)
	},
	"transaction": func(c *shortConnection) {
		c.expectCommandReply("OK", "WATCH", c.key)
		c.expectCommandReply("OK", "MULTI")
		c.expectCommandReply("QUEUED", "SET", c.key, "a")
		c.expectCommandReply("[OK]", "EXEC")
	},
	"watching": func(c *shortConnection) {
		c.expectCommandReply("OK", "WATCH", c.key)
		c.expectCommandReply("OK", "MULTI")
		c.expectCommandReply("QUEUED", "SET", c.key, "never")
	},
	"half a command": func(c *shortConnection) {
		c.expectCommandReply("PONG", "PING")
		c.writeRaw("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$100000\r\n" + strings.Repeat("x", 5000))
	},
	"unread replies": func(c *shortConnection) { c.writeRaw(strings.Repeat(harness.EncodeCommand("GET", c.key), 20)) },
	"malformed": func(c *shortConnection) {
		c.writeRaw("*1\r\n$x\r\n")
		c.expectReply("(error) ERR Protocol error")
	},
}

// runScenario runs the named scenario on a new connection, and closes it with a TCP reset if sendReset is true.
func runScenario(address, name string, clientIndex int, sendReset bool) error {
	socket, err := net.DialTimeout("tcp", address, harness.Timeout)
	if err != nil {
		return err
	}
	defer socket.Close()
	c := &shortConnection{socket: socket.(*net.TCPConn), reader: bufio.NewReader(socket), key: "visitor:" + strconv.Itoa(clientIndex)}
	c.err = socket.SetDeadline(time.Now().Add(harness.Timeout))
	if scenarios[name](c); c.err != nil {
		return fmt.Errorf("%s: %w", name, c.err)
	}
	if sendReset {
		return c.socket.SetLinger(0)
	}
	return nil
}

func (c *shortConnection) expectCommandReply(prefix string, command ...string) {
	c.writeRaw(harness.EncodeCommand(command...))
	c.expectReply(prefix)
}

func (c *shortConnection) writeRaw(raw string) {
	if c.err == nil {
		_, c.err = io.WriteString(c.socket, raw)
	}
}

// expectReply reads one reply, and sets c.err unless its formatted text starts with prefix.
func (c *shortConnection) expectReply(prefix string) {
	if c.err != nil {
		return
	}
	var reply harness.Reply
	if reply, c.err = harness.ReadReply(c.reader); c.err == nil && !strings.HasPrefix(reply.String(), prefix) {
		c.err = fmt.Errorf("expected %q, got %q", prefix, reply)
	}
}
