package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file restates the final IR, and its memory plan, as the plain data that the runtime follows.

// result is the program, in which stages leave what they have in common to the pipeline. It is nil before the last pass.
func (c *compilation) result() *program.Program {
	if c.parts == nil {
		return nil
	}
	p, s, facts := c.parts[0], &c.Strategy, &c.root.Facts
	if c.staged() {
		p = &program.Program{Stages: c.parts}
	}
	p.Mesh, p.Ops = *c.mesh, facts.Ops
	p.Settings = program.Settings{
		Ranks: s.Ranks, Stages: len(c.stages), MicroBatch: s.MicroBatch, Accumulation: s.Accumulation,
		Padding: facts.Padding, Coupling: facts.Coupling, GlobalLoss: facts.GlobalLoss, Counts: facts.Counts, Tokens: facts.Tokens, IndexChecks: facts.IndexChecks,
		Perplexity: facts.Perplexity, Schedule: s.Schedule, Betas: s.Optimizer.Betas, LossScale: s.LossScale, Heartbeat: s.Heartbeat, CollectiveTimeout: s.Timeout,
	}
	if ranks := s.Splits.Ranks(); ranks > 1 {
		p.Settings.SplitRanks = ranks
	}
	if s.Reproducible.On {
		p.Settings.GradUnit = c.gradUnit() * float64(s.Replicas())
	}
	return p
}

func routineOf(f *ir.Func, instrs []instr) program.Routine {
	routine := program.Routine{Name: f.Name, Entry: f.Entry}
	for _, v := range f.Values {
		if v.Op == ir.OpStore && v.Global.Kind == ir.Agreed {
			routine.Agree = append(routine.Agree, program.Agreement{Control: v.Global.Name, About: v.Global.Message})
		}
	}
	for _, in := range instrs {
		for _, b := range in.buffers {
			in.Buffers = append(in.Buffers, b.span())
		}
		routine.Instrs = append(routine.Instrs, in.Instr)
	}
	return routine
}

// describeTensors lists the globals: the state and the main entry point's data, and then the data of each other one.
func (m *memoryPlan) describeTensors() {
	written, byEntry := writtenBy(m.Funcs...), map[string][]program.Tensor{}
	for _, g := range m.globals {
		if g.Entry != "" && g.Role == ir.Activation {
			continue
		}
		byEntry[g.Entry] = append(byEntry[g.Entry], program.Tensor{
			Role: g.Role, Name: g.Name, Type: g.Type, Sharding: g.Sharding, Offset: m.homes[g].offset, Transient: m.homes[g].transient,
			Kind: g.Kind, Of: g.Of, Frozen: g.Frozen, Exact: g.Exact, Aliases: g.Aliases, Members: g.Members, Scaled: g.Scaled, Optional: g.Optional, Default: g.Default,
			Limit: g.Limit, Labels: g.Labels, LossOnly: g.LossOnly,
			Diverges: m.diverges(g), SharedBy: m.sharedBy(g, written[g]),
		})
	}
	m.program.Tensors = byEntry[""]
	for _, view := range m.entries()[1:] {
		m.program.Entries = append(m.program.Entries, program.Entry{Name: view.entry, Positions: view.length(), Tensors: byEntry[view.entry]})
	}
	slices.SortStableFunc(m.program.Entries, func(a, b program.Entry) int { return a.Positions - b.Positions })
}

// diverges reports whether each node trains its own value of a parameter.
func (c *compilation) diverges(g *ir.Global) bool {
	return g.Role == ir.Param && !g.Frozen && c.replicasDiverge()
}

// sharedBy is how many consecutive ranks have the same value of some state, or 0 if all do.
func (c *compilation) sharedBy(g *ir.Global, written bool) int {
	switch {
	case c.diverges(g), g.Role == ir.Optimizer && c.replicasDiverge():
		return c.Strategy.NodeRanks
	case g.Role == ir.Buffer && written:
		return c.Strategy.Splits.Ranks()
	case g.Kind.IsHistory():
		return 1
	}
	return 0
}

// describeCalls says what the engine runs, and when.
func (c *compilation) describeCalls(p *program.Program) {
	p.Modules = c.Facts.Layers
	for _, f := range c.Funcs {
		if f.Hook != (ir.Hook{}) {
			p.Hooks = append(p.Hooks, program.Hook{Routine: f.Name, Hook: f.Hook})
		}
	}
	for _, s := range c.Schedules {
		own := program.PipelineSchedule{Schedule: s}
		for _, name := range c.dataReaders(s) {
			if own.Feeds != "" {
				own.AlsoFeeds = append(own.AlsoFeeds, own.Feeds)
			}
			own.Feeds = name
		}
		p.Schedules = append(p.Schedules, own)
	}
	for _, view := range c.entries()[1:] {
		for _, name := range []string{forwardFunc, gatheredFunc, evaluateFunc, countFunc, backwardFunc, noSyncFunc} {
			if (view.Func(name) == nil) != (c.Func(name) == nil) { // one state machine serves them all
				refuse("entry point %q does not take the same calls as the main one: only one has @%s; leave it out", view.entry, name)
			}
		}
	}
	writeTransitions(c, p)
}

// dataReaders names the functions of a schedule that take each micro-batch, one for each chunk.
func (c *compilation) dataReaders(s ir.Schedule) (names []string) {
	for name := range s.Calls() {
		if phase := c.Func(name).Phase; (phase == ir.Forward || phase == ir.Evaluate) && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}
