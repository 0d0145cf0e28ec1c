//go:build cuda

package main

import (
	"maps"
	"slices"
	"time"
)

// stream is a sequence of ops. Those of a stream that is being captured go to its shadow, and never run.
type stream struct {
	last    *op
	shadow  *stream
	graph   *graph        // of a shadow
	expects *communicator // the last to launch on it
}

// task is what an op does. A graph queues the same one many times.
type task struct {
	name   string
	takes  time.Duration         // on the GPU's imaginary clock
	run    func(*op) (done bool) // nil for one that only waits
	queued func(*op)             // may be nil
}

type op struct {
	task
	stream *stream
	after  []*op
	behind *op             // it may not run before this one, though nothing promises so
	clock  map[*stream]int // how many ops of each stream come before this one, itself included

	queuedAt, seenAt int // the ticks at which the host queued it, and learnt that it was done
	endsAt           time.Duration
	running, done    bool
}

// precedes reports whether CUDA promises that o ends before later begins.
func (o *op) precedes(later *op) bool {
	return o.seenAt != 0 && o.seenAt < later.queuedAt || later.clock[o.stream] >= o.clock[o.stream]
}

// queue appends a task to a stream. It also follows some other ops, which may be nil.
func (t *thread) queue(s *stream, k task, after ...*op) *op {
	if s.shadow != nil {
		s = s.shadow
	}
	o := &op{task: k, stream: s, clock: map[*stream]int{}, queuedAt: t.tick}
	o.after = slices.DeleteFunc(append(after, s.last), func(o *op) bool { return o == nil })
	for _, earlier := range o.after {
		o.endsAt = max(o.endsAt, earlier.endsAt)
		for other, n := range earlier.clock {
			o.clock[other] = max(o.clock[other], n)
		}
	}
	o.clock[s]++
	o.endsAt += k.takes
	if s.last = o; s.graph != nil {
		s.graph.ops = append(s.graph.ops, o)
		return o
	}
	if t.current().pending = append(t.current().pending, o); k.queued != nil {
		k.queued(o)
	}
	return o
}

// advance runs o and what it follows, and nothing else that it can do without.
func (o *op) advance() (done bool) {
	if o == nil || o.done || o.running {
		return o == nil || o.done
	}
	o.running = true
	defer func() { o.running = false }()
	o.done = !slices.ContainsFunc(o.after, func(earlier *op) bool { return !earlier.advance() }) && o.behind.advance() && (o.run == nil || o.run(o))
	return o.done
}

// see records that the host knows o to be done.
func (o *op) see(tick int) {
	if o != nil && o.seenAt == 0 {
		o.seenAt = tick
		for _, earlier := range o.after {
			earlier.see(tick)
		}
	}
}

// queryTime is longer than hardware would take to answer, to spare the CPU.
const queryTime = 20 * time.Millisecond

func (c *call) query(o *op) {
	if o != nil && o.stream.graph != nil {
		faultf("captured work cannot be queried")
	}
	c.forbidInCapture()
	if c.awaitOp(queryTime, o) {
		o.see(c.tick)
	} else {
		c.status = notReady
	}
}

// trapped ends a call that was waiting when a kernel of its process trapped.
type trapped struct{}

func (t *thread) awaitOp(limit time.Duration, o *op) bool {
	return t.await(limit, func() bool {
		done := o.advance()
		if t.sticky != 0 {
			panic(trapped{})
		}
		return done
	})
}

// synchronise waits for all that the current context has queued, as the calls that free memory do.
func (t *thread) synchronise() {
	t.forbidInCapture()
	context := t.current()
	for _, o := range slices.Clone(context.pending) {
		if !t.awaitOp(timeout, o) {
			faultf("%s never ends, so this call would hang", o.name)
		}
		o.see(t.tick)
	}
	context.pending = slices.DeleteFunc(context.pending, func(o *op) bool { return o.done })
}

func (t *thread) forbidInCapture() {
	if t.capturing > 0 {
		faultf("the thread is capturing a stream")
	}
}

// event stands for an op, or for nothing yet.
type event struct {
	op              *op
	timed, recorded bool
}

func recordEvent(c *call) {
	e := lookUp[*event](c.thread, c.args[1])
	e.op, e.recorded = c.stream().tail(), true
}

func elapsedTime(c *call) {
	var at [2]time.Duration
	for i := range at {
		switch e := lookUp[*event](c.thread, c.args[i]); {
		case !e.timed || !e.recorded:
			c.status = invalidHandle
		case e.op != nil && e.op.seenAt == 0:
			c.status = notReady
		case e.op != nil:
			at[i] = e.op.endsAt
		}
	}
	c.value = int(at[1] - at[0])
}

func (c *call) stream() *stream {
	s := lookUp[*stream](c.thread, c.args[0])
	if s.expects != nil && s.expects.job != nil && !s.expects.finalized {
		faultf("NCCL has yet to put its last group on the stream")
	}
	return s
}

// tail is the op that whatever is now queued on s would follow.
func (s *stream) tail() *op {
	if s.shadow != nil {
		return s.shadow.last
	}
	return s.last
}

func waitForEvent(c *call) {
	s, awaited := c.stream(), lookUp[*event](c.thread, c.args[1]).op
	var from *graph
	if awaited != nil {
		from = awaited.stream.graph
	}
	if from != nil && !from.ended && s.shadow == nil {
		from.include(s)
	}
	if s.shadow != nil && s.shadow.graph != from || s.shadow == nil && from != nil {
		faultf("the event and the stream are not of the same capture")
	}
	c.queue(s, task{name: "a wait"}, awaited)
}

// graph is what a capture recorded.
type graph struct {
	streams []*stream // that took part, the first being where it began
	ops     []*op
	ended   bool
}

// executable is an instance of a graph. Its branches run on streams of their own.
type executable struct {
	*graph
	branches map[*stream]*stream // by shadow
}

func (g *graph) include(s *stream) {
	g.streams, s.shadow = append(g.streams, s), &stream{graph: g}
}

func beginCapture(c *call) {
	s := c.stream()
	if s.shadow != nil {
		faultf("the stream is already being captured")
	}
	new(graph).include(s)
	c.queue(s, task{name: "the start of a graph"})
	c.capturing++
}

func endCapture(c *call) {
	first := c.stream()
	if first.shadow == nil || first.shadow.graph.streams[0] != first || c.capturing == 0 {
		faultf("this thread began no capture on the stream")
	}
	g, end := first.shadow.graph, first.tail()
	for _, s := range g.streams {
		if !s.tail().precedes(end) {
			c.status = unjoined
		}
		s.shadow = nil
	}
	if g.ended, c.capturing = true, c.capturing-1; c.status == 0 {
		c.value = c.register(g)
	}
}

func instantiate(c *call) {
	c.forbidBesideCollectives()
	e := &executable{lookUp[*graph](c.thread, c.args[0]), map[*stream]*stream{}}
	for _, o := range e.ops {
		e.branches[o.stream] = new(stream)
	}
	c.value = c.register(e)
}

func launchGraph(c *call) {
	e, originalOf := lookUp[*executable](c.thread, c.args[1]), map[*op]*op{}
	streams := maps.Clone(e.branches)
	streams[e.ops[0].stream] = c.stream()
	for _, o := range e.ops {
		var after []*op
		for _, earlier := range o.after {
			after = append(after, originalOf[earlier])
		}
		originalOf[o] = c.queue(streams[o.stream], o.task, after...)
	}
}

func init() {
	define(map[string]func(*call){
		"cuStreamCreateWithPriority": func(c *call) {
			if c.args[0] != nonBlocking {
				faultf("a stream that synchronises with the default one is not modelled")
			}
			c.value = c.register(new(stream))
		},
		"cuStreamDestroy":   destroy[*stream],
		"cuStreamQuery":     func(c *call) { c.query(c.stream().tail()) },
		"cuStreamWaitEvent": waitForEvent,

		"cuEventCreate":      func(c *call) { c.value = c.register(&event{timed: c.args[0]&disableTiming == 0}) },
		"cuEventDestroy":     destroy[*event],
		"cuEventRecord":      recordEvent,
		"cuEventElapsedTime": elapsedTime,
		"cuEventQuery":       func(c *call) { c.query(lookUp[*event](c.thread, c.args[0]).op) },

		"cuStreamBeginCapture":        beginCapture,
		"cuStreamEndCapture":          endCapture,
		"cuGraphInstantiateWithFlags": instantiate,
		"cuGraphUpload":               func(c *call) { lookUp[*executable](c.thread, c.args[1]) },
		"cuGraphLaunch":               launchGraph,
		"cuGraphDestroy":              destroy[*graph],
		"cuGraphExecDestroy":          destroy[*executable],
	})
}
