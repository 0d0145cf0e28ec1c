package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// buffer is storage for one or more values of a function, in turn.
type buffer struct {
	global      *ir.Global // nil for a temporary
	host        bool       // in a GPU program's host arena
	bytes       int
	first, last int // the ops between which it is live
	offset      int
	whole       *buffer // if it is part of another; its offset is then in that
}

func (b *buffer) span() program.Span {
	if b.whole != nil {
		return program.Span{Offset: b.whole.offset + b.offset, Bytes: b.bytes}
	}
	return program.Span{Offset: b.offset, Bytes: b.bytes}
}

// instr is an instruction whose buffers have no offsets yet.
type instr struct {
	program.Instr
	buffers []*buffer
}

// bufferiser turns one function of values into instructions on buffers. A value that is stored to
// a global is computed right there whenever the global's old value is no longer needed.
type bufferiser struct {
	f        *ir.Func
	limits   target.LoopLimits
	kernels  map[*ir.Func]int
	users    map[*ir.Value][]*ir.Value
	at       map[*ir.Value]int
	lastUse  map[*ir.Value]int
	lastRead map[*ir.Global]int
	dest     map[*ir.Value]*ir.Global // where a value ends up, perhaps after updates in place
	replaces map[*ir.Value]*ir.Value  // the temporary that a call's result is written over
	stacked  map[*ir.Value]*ir.Value  // the call that would only copy a result to its place among others

	of      map[*ir.Value]*buffer
	buffers []*buffer
	instrs  []instr
	tickets map[*ir.Value]int
}

func bufferise(f *ir.Func, kernels map[*ir.Func]int, limits target.LoopLimits) ([]*buffer, []instr) {
	z := &bufferiser{f: f, limits: limits, kernels: kernels, users: f.Users(), at: positions(f.Values), lastUse: map[*ir.Value]int{},
		lastRead: map[*ir.Global]int{}, dest: map[*ir.Value]*ir.Global{}, replaces: map[*ir.Value]*ir.Value{},
		stacked: map[*ir.Value]*ir.Value{}, of: map[*ir.Value]*buffer{}, tickets: map[*ir.Value]int{}}
	z.analyse()
	for _, v := range f.Values {
		z.lower(v)
	}
	for _, v := range f.Values {
		if v.Op == ir.OpStore && z.of[v.Args[0]].global != v.Global {
			z.copy(z.of[v.Args[0]], z.allocate(v.Global, v.Global.Type, len(f.Values)))
		}
	}
	return z.buffers, z.instrs
}

// updated returns the operand that a result overwrites, and the op that does so, or nil.
func updated(result *ir.Value) (operand, by *ir.Value) {
	if result.Op == ir.OpResult {
		if start := result.Collective(); start != nil && start.Op.InPlace() {
			return start.Args[result.Index], start
		} else if call := result.Args[0]; start == nil && call.Kernel.Nest == ir.NestScatter {
			return call.Args[0], call
		}
	}
	return nil, nil
}

func (z *bufferiser) analyse() {
	for at, v := range z.f.Values {
		if v.Op == ir.OpStore {
			at, z.dest[v.Args[0]] = len(z.f.Values), v.Global
		} else if v.Op.Class() == ir.Collective && !v.Op.InPlace() {
			at = z.at[z.users[v][0]] // it reads them until its wait
		}
		for _, arg := range v.Args {
			z.lastUse[arg] = max(z.lastUse[arg], at)
			if arg.Op == ir.OpLoad {
				z.lastRead[arg.Global] = max(z.lastRead[arg.Global], at)
			}
		}
	}
	for _, v := range slices.Backward(z.f.Values) {
		if operand, by := updated(v); operand != nil && z.diesAt(operand, by) {
			z.dest[operand] = z.dest[v]
		} else if v.Op == ir.OpResult && operand == nil {
			z.findStacked(v)
			z.findReplaced(v)
		}
	}
}

// findStacked has the parts of a stack written straight to their places in it, if they are temporaries that nothing else needs.
func (z *bufferiser) findStacked(result *ir.Value) {
	call := result.Args[0]
	strays := func(part *ir.Value) bool {
		operand, _ := updated(part)
		return part.Op != ir.OpResult || part.Args[0].Op != ir.OpCall || operand != nil || len(z.users[part]) > 1 ||
			part.Bytes()%program.Alignment != 0 || onlyStacks(part.Args[0].Kernel)
	}
	if call.Op == ir.OpCall && z.dest[result] == nil && onlyStacks(call.Kernel) && !slices.ContainsFunc(call.Args, strays) {
		for _, part := range call.Args {
			z.stacked[part] = call
		}
	}
}

// placeInStack is the buffer of a part. The first to be written allocates the whole.
func (z *bufferiser) placeInStack(part *ir.Value) *buffer {
	call := z.stacked[part]
	whole := z.users[call][0]
	if z.of[whole] == nil {
		z.bind(whole, z.allocate(nil, whole.Type, z.at[part.Args[0]]), z.at[call])
	}
	return &buffer{bytes: part.Bytes(), whole: z.of[whole], offset: bytesOf(call.Args[:slices.Index(call.Args, part)])}
}

// findReplaced has a call write a result over an operand that dies there, so that a running sum, say, stays in one buffer.
// A result that goes to state is better computed there.
func (z *bufferiser) findReplaced(result *ir.Value) {
	call, dest := result.Args[0], z.dest[result]
	if call.Op != ir.OpCall || z.stacked[result] != nil || dest != nil && dest.Role != ir.Activation || result.Size() != call.Kernel.Domain.Size() {
		return
	}
	for _, arg := range call.Args {
		if arg.Op != ir.OpResult || arg.Args[0].Op != ir.OpCall || arg.Args[0].Kernel.Nest == ir.NestScatter || z.lastUse[arg] != z.at[call] {
			continue
		}
		taken := slices.ContainsFunc(z.users[call], func(other *ir.Value) bool { return z.replaces[other] == arg })
		if !taken && arg.Bytes() == result.Bytes() && z.readsInStep(call, func(v *ir.Value) bool { return v == arg }) {
			z.replaces[result], z.dest[arg] = arg, dest
			return
		}
	}
}

// diesAt reports whether op may overwrite v.
func (z *bufferiser) diesAt(v, op *ir.Value) bool {
	if op.Op == ir.OpCall && len(op.Kernel.Users()[op.Kernel.Args()[0]]) > 1 {
		return false // a scatter whose updates read its table
	}
	others := z.users[v][slices.Index(z.users[v], op)+1:]
	return z.lastUse[v] == z.at[op] && !slices.Contains(others, op) && (v.Op != ir.OpLoad || z.lastRead[v.Global] == z.at[op])
}

func (z *bufferiser) allocate(g *ir.Global, t ir.Type, at int) *buffer {
	z.buffers = append(z.buffers, &buffer{global: g, bytes: t.Bytes(), first: at, last: at})
	return z.buffers[len(z.buffers)-1]
}

// fresh returns a buffer for op to write a value to: its destination, if that is free by now.
func (z *bufferiser) fresh(dest *ir.Global, t ir.Type, op *ir.Value) *buffer {
	at := z.at[op]
	loadsDest := func(v *ir.Value) bool { return v.Op == ir.OpLoad && v.Global == dest }
	if last, read := z.lastRead[dest]; read && (last > at || last == at && !z.readsInStep(op, loadsDest)) {
		dest = nil
	}
	b := z.allocate(dest, t, at)
	b.host = onHost(op)
	return b
}

// readsInStep reports whether a call reads each element of some operands only to compute the same element of
// its results, so that it may write a result over them. A GPU also finishes a row's reductions before it stores to the row.
func (z *bufferiser) readsInStep(call *ir.Value, picks func(operand *ir.Value) bool) bool {
	if call.Op != ir.OpCall {
		return false
	}
	derived := map[*ir.Value]bool{}
	for i, param := range call.Kernel.Args() {
		derived[param] = picks(call.Args[i])
	}
	k := call.Kernel
	reducesFirst := k.Nest == ir.NestRows && !k.Host && z.limits.MinHeldRow > 0 && k.Domain[1] >= z.limits.MinHeldRow
	for _, v := range k.Values {
		switch {
		case !derived[v] && !slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return derived[arg] }):
		case reducesFirst && (k.SumsColumns(v) || sweptLength(v) == k.Domain[1] && v.Size() == k.Domain[0]):
		case reducesFirst && dropsMargin(v), v.Size() == k.Domain.Size() && (v.Op == ir.OpArg || v.Op == ir.OpReshape || v.Op.Class() == ir.Elementwise):
			derived[v] = true
		default:
			return false
		}
	}
	return true
}

// writable returns a buffer that holds v and that op may overwrite, on its way to dest.
func (z *bufferiser) writable(v, op *ir.Value, dest *ir.Global) *buffer {
	if own := z.of[v]; z.diesAt(v, op) && (own.global == nil || own.global == dest) {
		return own
	}
	dup := z.fresh(dest, v.Type, op)
	z.copy(z.of[v], dup)
	return dup
}

func (z *bufferiser) copy(from, to *buffer) {
	z.instrs = append(z.instrs, instr{program.Instr{Op: ir.OpCopy}, []*buffer{from, to}})
}

// results lists, by index, the ops that pick the results of a call or wait. An unused one is nil.
func (z *bufferiser) results(v *ir.Value) []*ir.Value {
	picks := make([]*ir.Value, len(v.ResultTypes()))
	for _, pick := range z.users[v] {
		picks[pick.Index] = pick
	}
	return picks
}

func (z *bufferiser) bind(v *ir.Value, b *buffer, until int) {
	b.last = max(b.last, until)
	if v != nil {
		z.of[v], b.last = b, max(b.last, z.lastUse[v])
	}
}

func (z *bufferiser) lower(v *ir.Value) {
	next := instr{Instr: program.Instr{Op: v.Op, Scope: v.Scope}}
	switch v.Op {
	case ir.OpLoad:
		z.bind(v, z.allocate(v.Global, v.Type, 0), 0)
		return
	case ir.OpStore, ir.OpResult:
		return
	case ir.OpCall:
		if len(v.Args) > 0 && z.stacked[v.Args[0]] == v {
			return
		}
		next.Kernel, next.Args = z.kernels[v.Kernel], len(v.Args)
		for _, arg := range v.Args {
			next.buffers = append(next.buffers, z.of[arg])
		}
		for i, pick := range z.results(v) {
			var out *buffer
			if v.Kernel.Nest == ir.NestScatter {
				out = z.writable(v.Args[0], v, z.dest[pick])
			} else if z.stacked[pick] != nil {
				out = z.placeInStack(pick)
			} else if out = z.of[z.replaces[pick]]; out == nil {
				out = z.fresh(z.dest[pick], v.Kernel.Results[i].Type, v)
			}
			z.bind(pick, out, z.at[v])
			next.buffers = append(next.buffers, out)
		}
	case ir.OpWait:
		next.Ticket = z.tickets[v.Args[0]]
	default:
		if v.Op.Class() != ir.Collective {
			ir.Fail("%v is not in a kernel", v.Op)
		}
		next.Group, next.DType, next.Distance, next.Ticket = v.Group, v.Args[0].DType, v.Distance, len(z.tickets)
		next.buffers, next.RowBytes, z.tickets[v] = z.collectiveBuffers(v), v.RowBytes(), next.Ticket
	}
	z.instrs = append(z.instrs, next)
}

func (z *bufferiser) collectiveBuffers(start *ir.Value) []*buffer {
	var read, written []*buffer
	for _, arg := range start.Args {
		if !start.Op.InPlace() {
			read = append(read, z.of[arg])
		}
	}
	wait := z.users[start][0]
	types := wait.ResultTypes()
	for i, pick := range z.results(wait) {
		switch {
		case start.Op == ir.OpSend:
			written = append(written, z.of[start.Args[i]])
		case start.Op.InPlace():
			written = append(written, z.writable(start.Args[i], start, z.dest[pick]))
		default:
			written = append(written, z.fresh(z.dest[pick], types[i], start))
		}
		z.bind(pick, written[i], z.at[wait])
	}
	return append(read, written...)
}
