package pop

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/keywatch"
	"github.com/slotwise/slotwise/proxy/task"
)

// plainGroupID matches IDs that every server accepts in XREADGROUP.
var plainGroupID = regexp.MustCompile(`^(>|[0-9]{1,19}(-[0-9]{1,19})?)$`)

// groupReadCommand is one running XREADGROUP.
type groupReadCommand struct{ streamCommand }

func (s *Service) serveGroupRead(e *crossslot.Executor) []byte {
	call, errorReply := parseStreamCall(e.Args, e.Now())
	if errorReply != nil {
		return chooseReply(e.Authorize(), errorReply)
	}
	c := &groupReadCommand{streamCommand{e, call}}
	return s.serveStreams(&c.streamCommand, keywatch.Kind{Name: "group " + string(c.group), NeedsKey: true}, func(readyIndexes []int) []byte {
		if readyIndexes != nil {
			return c.deliverEntries(readyIndexes, c.convertWaitError)
		}
		if failure := s.authorizeDuring(e, c.keys, c.validateStreams); failure != nil {
			return failure
		}
		return c.deliverEntries(listIndexes(len(c.keys)), c.restoreError)
	})
}

// validateStreams returns the first error that a server would find in the types, groups and IDs, and changes nothing.
func (c *groupReadCommand) validateStreams() (failure []byte) {
	indexes := listIndexes(len(c.keys))
	results := c.sendToStreams(task.Request{}, indexes, func(index int) []byte {
		return resp.Command("XPENDING", string(c.keys[index]), string(c.group), "-", "+", "0")
	})
	indexes = slices.DeleteFunc(indexes, func(index int) bool { return !resp.IsError(results[index].Reply) && plainGroupID.Match(c.ids[index]) })
	// A node validates all streams before it reads any, and rejects "$". That needs no other permission than the
	// command's and gives the exact error, but always counts in the node's error statistics.
	results = c.sendToStreams(task.Request{}, indexes, func(index int) []byte {
		return c.formatRead(c.keys[index], c.keys[index], c.ids[index], []byte("$"))
	})
	for i, result := range results {
		if index := indexes[i]; string(c.ids[index]) == "$" || !bytes.HasPrefix(result.Reply, []byte("-ERR The $ ID")) {
			return c.restoreError(index, result.Reply)
		}
	}
	return nil
}

// deliverEntries reads the streams at indexes, and returns the client's reply, or nil if they have no entries.
//
// If one stream's read is rejected while another delivers new entries, the reply has those, and the client's next call
// gets the error. A read with an unknown outcome fails the call, since only that tells the client to read its pending
// entries. With NOACK there are none, so the error would lose the other streams' entries too.
func (c *groupReadCommand) deliverEntries(indexes []int, convertError func(index int, errorReply []byte) []byte) []byte {
	results := c.sendToStreams(task.Request{AtMostOnce: true, MustDeliver: true}, indexes, func(index int) []byte {
		return c.formatRead(c.keys[index], c.ids[index])
	})
	var failure []byte
	entries, hasDelivered := make([][]byte, len(c.keys)), false
	for i, result := range results {
		switch index := indexes[i]; {
		case !c.hasNoAck && bytes.HasPrefix(result.Reply, []byte("-ERR outcome unknown")):
			return result.Reply
		case resp.IsError(result.Reply):
			if failure == nil || isTransient(failure) {
				failure = convertError(index, result.Reply)
			}
			continue
		case !resp.IsNull(result.Reply):
			entries[index], hasDelivered = getEntries(result.Reply), hasDelivered || string(c.ids[index]) == ">"
		}
		c.RecordWrite(result.Conn) // a read without entries can create the consumer
	}
	if failure != nil && !hasDelivered {
		return failure
	}
	return c.formatReply(entries)
}

// convertWaitError is restoreError for a command that has blocked. Redis 7.0, which alone lacks WAITAOF, has errors of
// its own for that.
func (c *groupReadCommand) convertWaitError(index int, errorReply []byte) []byte {
	if !resp.HasAnyCode(errorReply, "NOGROUP", "WRONGTYPE") || c.Routing.Topology.Commands.LookupName("waitaof") != nil {
		return c.restoreError(index, errorReply)
	}
	key := c.keys[index]
	if typeName := sendStep(c.Executor, task.Request{Frame: resp.Command("TYPE", string(key))}, key).Reply; string(resp.Text(typeName)) == "stream" {
		return resp.Error("NOGROUP the consumer group this client was blocked on no longer exists")
	}
	return resp.Error("UNBLOCKED the stream key no longer exists")
}

// restoreError returns errorReply, which the stream at index has caused, with the client's name for its key.
func (c *groupReadCommand) restoreError(index int, errorReply []byte) []byte {
	const prefix = "-NOGROUP No such key '"
	key := c.keys[index]
	if storedPrefix := key[:len(key)-len(c.GetClientName(key))]; bytes.HasPrefix(errorReply, append([]byte(prefix), storedPrefix...)) {
		return append([]byte(prefix), errorReply[len(prefix)+len(storedPrefix):]...)
	}
	return errorReply
}
