package strategy

import (
	"cmp"
	"slices"
)

// Action is what a stage of a pipeline does for one micro-batch.
type Action uint8

// The actions: three passes, and the transfers that join a chunk to its neighbours.
const (
	ForwardPass  Action = iota
	BackwardPass        // under [ZeroBubble], without what it leaves to the weight pass
	WeightPass          // the weights' gradients, under [ZeroBubble] alone
	Receive
	Send
	ReceiveGrad
	SendGrad
)

// Task is an action of one of a stage's chunks. Its n-th run is for micro-batch n.
type Task struct {
	Action Action
	Chunk  int
}

// ChunksPerStage is how many parts of the model a stage holds. Chunk c of stage s is part c·Stages + s.
func (p Pipeline) ChunksPerStage() int {
	if p.Schedule != Interleaved || p.Stages <= 1 {
		return 1
	}
	return max(p.Chunks, 1)
}

// Training lists what a stage does in a step, tick by tick. A send lasts until it is received, so each schedule has
// neighbours meet once for a forward and a backward pass. They then lose no time, whichever of those is the longer.
func (p Pipeline) Training(stage, microBatches int) [][]Task {
	if p.ChunksPerStage() > 1 {
		return p.interleave(stage, p.longRounds(microBatches), true)
	}
	return p.alternate(stage, microBatches)
}

// Evaluation is [Pipeline.Training] for forward passes alone. Whatever a stage receives, its next pass takes.
func (p Pipeline) Evaluation(stage, microBatches int) [][]Task {
	if p.ChunksPerStage() == 1 {
		return slices.Repeat([][]Task{p.linked(stage, []Task{{Receive, 0}, {ForwardPass, 0}, {Send, 0}})}, microBatches)
	}
	var rounds []int
	for left := microBatches; left > 0; left -= p.Stages {
		rounds = append(rounds, min(left, p.Stages))
	}
	return p.interleave(stage, rounds, false)
}

// alternate is 1F1B: of P stages, stage s runs P-s forward passes, and then takes turns.
//
// Zero bubble (ZB-H1 in Qi et al., 2023) is the same with shorter backward passes, so that the first gradient comes back
// sooner. Stage s runs each weight pass s micro-batches late, and the last ones while it would otherwise have finished.
func (p Pipeline) alternate(stage, n int) (ticks [][]Task) {
	lag, splits := p.Stages-1-stage, p.Schedule == ZeroBubble
	for i := range n + p.Stages {
		tick := make([]Task, 0, 7)
		add := func(action Action, micro int, due bool) {
			if due && 0 <= micro && micro < n {
				tick = append(tick, Task{action, 0})
			}
		}
		add(WeightPass, i-p.Stages, splits && i < n) // it frees the slot that is received into
		add(SendGrad, i-lag-1, true)
		add(WeightPass, i-p.Stages, splits && i >= n)
		add(Receive, i, true)
		add(ForwardPass, i, true)
		add(ReceiveGrad, i-lag, true)
		add(Send, i, true)
		add(BackwardPass, i-lag, true)
		ticks = append(ticks, p.linked(stage, tick))
	}
	return ticks
}

// longRounds shares micro-batches out among as many rounds as can each fill the pipeline.
func (p Pipeline) longRounds(microBatches int) []int {
	rounds := make([]int, max(microBatches/p.Stages, 1))
	for i := range rounds {
		rounds[i] = (microBatches + len(rounds) - 1 - i) / len(rounds)
	}
	return rounds
}

// interleave is Megatron's schedule (Narayanan et al., 2021), for rounds of any size, the largest first. A round's
// micro-batches all pass through one chunk before the next. In a tick a stage runs a forward and a backward pass, and then meets both neighbours.
func (p Pipeline) interleave(stage int, rounds []int, trains bool) (ticks [][]Task) {
	const idle = -1
	chunks, last := p.ChunksPerStage(), p.Stages-1
	var order []int // the chunk of each forward pass
	for _, size := range rounds {
		for chunk := range chunks {
			order = append(order, slices.Repeat([]int{chunk}, size)...)
			order = append(order, slices.Repeat([]int{idle}, max(p.Stages-size, 0))...) // the first is still on its way round
		}
	}
	turn := (chunks-1)*max(rounds[0], p.Stages) + last // when the first backward pass runs
	forward := func(stage, t int) (chunk int, runs bool) {
		if i := t - stage; 0 <= i && i < len(order) && order[i] != idle {
			return order[i], true
		}
		return 0, false
	}
	backward := func(stage, t int) (chunk int, runs bool) {
		chunk, runs = forward(last-stage, t-turn)
		return chunks - 1 - chunk, runs && trains
	}
	// Link s joins stage s to the next, in a ring. The even links go first, so that no transfer waits for a chain of others.
	links := []int{(stage + last) % p.Stages, stage}
	slices.SortFunc(links, func(a, b int) int { return cmp.Or(a%2-b%2, a-b) })
	for t := range turn + last + len(order) {
		tick := make([]Task, 0, 6)
		if chunk, runs := forward(stage, t); runs {
			tick = append(tick, Task{ForwardPass, chunk})
		}
		if chunk, runs := backward(stage, t); runs {
			tick = append(tick, Task{BackwardPass, chunk})
		}
		for _, link := range links {
			add := func(part int, runs bool, earlier, later Action) { // for what crosses between that part and the next
				switch {
				case !runs || part < 0 || part == p.Stages*chunks-1:
				case link == stage:
					tick = append(tick, Task{earlier, part / p.Stages})
				default:
					tick = append(tick, Task{later, (part + 1) / p.Stages})
				}
			}
			chunk, runs := forward(link, t)
			add(chunk*p.Stages+link, runs, Send, Receive)
			next := (link + 1) % p.Stages
			chunk, runs = backward(next, t)
			add(chunk*p.Stages+next-1, runs, ReceiveGrad, SendGrad)
		}
		ticks = append(ticks, tick)
	}
	return ticks
}

// linked leaves out the transfers beyond the ends of the model.
func (p Pipeline) linked(stage int, tick []Task) []Task {
	return slices.DeleteFunc(tick, func(t Task) bool {
		_, _, meets := p.Peer(stage, t)
		return t.Action >= Receive && !meets
	})
}

// Peer is the other end of a transfer. A pass has none.
func (p Pipeline) Peer(stage int, t Task) (peer int, theirs Task, meets bool) {
	part := t.Chunk*p.Stages + stage
	switch t.Action {
	case Receive:
		part, theirs.Action = part-1, Send
	case Send:
		part, theirs.Action = part+1, Receive
	case ReceiveGrad:
		part, theirs.Action = part+1, SendGrad
	case SendGrad:
		part, theirs.Action = part-1, ReceiveGrad
	default:
		return 0, Task{}, false
	}
	theirs.Chunk = part / p.Stages
	return part % p.Stages, theirs, 0 <= part && part < p.Stages*p.ChunksPerStage()
}
