package pipeline_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/slotwise/slotwise/test/harness"
)

var (
	firstSeed  = flag.Uint64("seed", 1, "the seed of the first random round")
	roundCount = flag.Uint64("rounds", 16, "how many random rounds to run on each target; each has the next seed")
)

// closeMode is how the writer closes its connection after it has sent a pipeline.
type closeMode string

const (
	keepOpen  closeMode = "open"
	halfClose closeMode = "half-close"
	fullClose closeMode = "close"
)

// round is one pipeline from a writer, with other clients blocked and subscribed.
type round struct {
	closeMode closeMode
	// stalled makes the nodes unresponsive when the pipeline is sent.
	stalled  bool
	protocol string
	blocking [][]string
	pipeline [][]string
	// completionCheck counts the groups in which the pipeline has finished.
	completionCheck []string
	// release wakes every client that is still blocked, and snapshot reads all the data.
	release, snapshot [][]string
}

func generateRound(mapping keyMapping, seed uint64) round {
	g := generator{random: rand.New(rand.NewPCG(seed, 0)), mapping: mapping}
	r := round{
		// Every 16 consecutive seeds include one stalled round for halfClose and one for fullClose.
		closeMode:       []closeMode{keepOpen, halfClose, fullClose, keepOpen}[seed%4],
		stalled:         seed%16 == 5 || seed%16 == 6,
		protocol:        g.pickOne([]string{"2", "3"}),
		blocking:        g.generateBlockingCommands(),
		completionCheck: []string{"EXISTS"},
	}
	length := 5 + g.random.IntN(80)
	if r.stalled {
		length += 200
	}
	if r.stalled && r.closeMode == halfClose {
		r.pipeline = g.expandTemplate("FLUSHALL ASYNC")
	}
	// A script runs after all earlier commands on its slot, so one per group marks the end.
	r.pipeline = slices.Concat(r.pipeline, g.generatePipeline(length),
		g.expandTemplate("PUBLISH "+randomChannel+" end"), g.expandInEveryGroup("@rewrite 1 $done #"))
	for group := range shardCount {
		r.completionCheck = append(r.completionCheck, mapping.makeKey(group, "done"))
	}
	r.release = slices.Repeat(g.expandInEveryGroup("RPUSH $list end;ZADD $zset 0 end;XADD $stream 1-* field end"), len(r.blocking))
	r.snapshot = g.expandInEveryGroup("MGET $a $b $counter $volatile $done;LRANGE $list 0 -1;LRANGE $backlog 0 -1;LLEN $ready;" +
		"ZRANGE $zset 0 -1 WITHSCORES;XRANGE $stream - +;SCARD $clock;DBSIZE")
	return r
}

func checkRandomPipelines(t *testing.T, server *target) {
	for _, code := range randomScripts {
		code.loadForForms(server.dialClient(t), callForms...)
		code.loadForForms(server.oracle.dialClient(t), callForms...)
	}
	for seed := *firstSeed; seed < *firstSeed+*roundCount; seed++ {
		r := generateRound(server.keyMapping, seed)
		t.Run(fmt.Sprint("seed ", seed, " ", r.closeMode), func(t *testing.T) {
			server.compareWithOracle(t, func(observed *target) []string {
				return r.recordTranscript(t, observed, r.stalled && observed == server)
			})
		})
	}
}

// recordTranscript returns a transcript of the writer's replies, what the other clients received, and the final data.
func (r round) recordTranscript(t *testing.T, server *target, stalled bool) (transcript []string) {
	writer, subscriber, observer := server.dialClient(t), server.dialClient(t), server.dialClient(t)
	writer.MustDo("HELLO", r.protocol)
	subscriber.MustDo("SUBSCRIBE", randomChannel)
	var blockedClients []*harness.Conn
	for _, command := range r.blocking {
		blockedClients = append(blockedClients, server.startBlockedClient(t, command...))
	}
	if stalled {
		server.stallNodes(t)
	}

	transcript = r.sendPipeline(writer)
	harness.WaitUntil(t, "the pipeline to finish", func() bool { return observer.MustDo(r.completionCheck...).Int == shardCount })
	for message := ""; message != "end"; {
		message = subscriber.Read().Elements[2].Text
		transcript = append(transcript, "subscriber received "+message)
	}
	transcript = append(transcript, formatTranscript(r.snapshot, observer.Pipeline(r.snapshot...))...)
	requireNoErrors(t, observer.Pipeline(r.release...))
	for i, client := range blockedClients {
		transcript = append(transcript, formatTranscript(r.blocking[i:i+1], client.ReadN(1))...)
	}
	// The next round's PUBLISH must not count this subscriber.
	subscriber.MustDo("UNSUBSCRIBE")
	return transcript
}

func (r round) sendPipeline(writer *harness.Conn) (transcript []string) {
	if r.closeMode == fullClose {
		// A reply to a closed socket would reset the connection, and a server then discards its unread input.
		writer.Send("CLIENT", "REPLY", "OFF")
		writer.SendPipeline(r.pipeline...)
		writer.Close()
		return nil
	}
	writer.SendPipeline(r.pipeline...)
	if r.closeMode == halfClose {
		writer.CloseWrite()
	}
	transcript = formatTranscript(r.pipeline, writer.ReadN(len(r.pipeline)))
	if r.closeMode == halfClose {
		writer.RequireClosed()
	}
	return transcript
}
