package redisclient

import (
	"context"
	"fmt"

	"github.com/slotwise/slotwise/internal/addressmap"
	"github.com/slotwise/slotwise/internal/resp"
)

// CheckIdentity returns an error if addressMap translates the address of node to another server, which could accept the node's
// writes. readID sends CLUSTER MYID to that server; one that denies it passes. If isConclusive is false, err is that of readID.
func CheckIdentity(node *Node, addressMap *addressmap.Map, readID func() (string, error)) (isConclusive bool, err error) {
	if node.ID == "" || !addressMap.HasAddress(node.Address) {
		return true, nil
	}
	var server string
	switch id, err := readID(); {
	case id == node.ID, IsDenied(err):
		return true, nil
	case err == nil:
		server = fmt.Sprintf("node %.40s", id)
	case HasCode(err, "ERR This instance has cluster support disabled"):
		server = "a standalone server"
	default:
		return false, err
	}
	return true, fmt.Errorf("%s answers instead of node %s%s", server, node.ID, addressMap.FormatHint(node.Address))
}

// checkIdentity is CheckIdentity for the server behind c.
func (c *Conn) checkIdentity(ctx context.Context, node *Node, addressMap *addressmap.Map) error {
	_, err := CheckIdentity(node, addressMap, func() (string, error) {
		reply, err := c.Do(ctx, "CLUSTER", "MYID")
		return string(resp.Text(reply)), err
	})
	return err
}
