package redisclient

import (
	"context"
	"strconv"
)

// ScanCount is the COUNT of a SCAN that occupies a node for about 2 ms.
const ScanCount = 2000

// ScanNode passes each key of node's database 0 that matches pattern to visit, possibly more than once.
func (r *Router) ScanNode(ctx context.Context, node *Node, pattern string, visit func(key []byte)) error {
	for cursor := "0"; ; {
		reply, err := r.DoOnNode(ctx, node, 0, "SCAN", cursor, "MATCH", pattern, "COUNT", strconv.Itoa(ScanCount))
		if err != nil {
			return err
		}
		var keys [][]byte
		cursor, keys = ParseScanPage(reply)
		for _, key := range keys {
			visit(key)
		}
		if cursor == "0" {
			return nil
		}
	}
}
