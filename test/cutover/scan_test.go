package cutover

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestScansReturnEveryElementAcrossTheCutover(t *testing.T) {
	forEachMapping(t, func(t *testing.T, m *migration) {
		conn, names := m.startProxy().Dial(), harness.FormatNames("name:", 2000)
		conn.CreateKeys(names)
		var scans []*harness.Scan
		for _, command := range append(conn.CreateCollections("all:", names), []string{"SCAN"}) {
			scan := &harness.Scan{Command: command, Options: []string{"COUNT", "100", "MATCH", "name:*"}}
			for scan.ElementCount < len(names)/2 {
				require.NoError(t, scan.RecordPage(conn.Do(scan.FormatCall()...)))
			}
			scans = append(scans, scan)
		}
		m.runCutover()
		for _, scan := range scans {
			for !scan.IsDone() {
				require.NoError(t, scan.RecordPage(conn.Do(scan.FormatCall()...)))
				require.Less(t, scan.CallCount, 1000, "%v does not end", scan.Command)
			}
			require.Zero(t, scan.CountMissing(names), "elements that %v missed", scan.Command)
		}
	})
}
