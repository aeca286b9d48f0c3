package task

// Fork runs body as a second coroutine with the same Origin, concurrently with t. The result yields until body has
// returned. t must call it before it ends, and may call it repeatedly.
func (t *Task) Fork(body func(*Task)) (join func()) {
	isFinished := false
	t.scheduler.SpawnFor(t.Origin, func(child *Task) {
		child.isCommitted = t.isCommitted
		body(child)
		isFinished = true
		t.Wake()
	})
	return func() {
		for !isFinished {
			t.Pause(Never)
		}
	}
}

// ForkEach runs body for each of items, each in its own Fork of t, and yields until all have returned.
func ForkEach[Item any](t *Task, items []Item, body func(child *Task, index int, item Item)) {
	joins := make([]func(), len(items))
	for i, item := range items {
		joins[i] = t.Fork(func(child *Task) { body(child, i, item) })
	}
	for _, join := range joins {
		join()
	}
}
