package memory

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestReservationsShareTheSizeOfOneRequest(t *testing.T) {
	budget := NewBudget(1600)
	assert.True(t, budget.TryReservation(600))
	assert.False(t, budget.TryReservation(101))
	budget.AddReservation(200)
	assert.False(t, budget.TryReservation(1))
	budget.AddReservation(-800)
	assert.True(t, budget.TryReservation(budget.GetMaxRequestSize()))
}
