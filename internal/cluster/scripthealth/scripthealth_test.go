package scripthealth

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAffectedVersions(t *testing.T) {
	for version, expected := range map[string]bool{
		"": false, "8.1.3": false, "9.0.0": true, "9.0.7": true, "9.0.8": false, "9.1.3": true, "9.1.4": false, "9.1.10": false,
		"9.2.0": false, "10.0.0": false,
	} {
		assert.Equal(t, expected, isAffectedVersion(version), version)
	}
}
