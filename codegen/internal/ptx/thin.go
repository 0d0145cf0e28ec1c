package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// A thin matmul streams its right operand from memory to registers, once, and multiplies it there by all of its few rows.
// A team of threads shares out k for some columns. In each step a thread takes a vector from each of several lines of memory:
//
//	for each step
//	  add the products of those vectors to the thread's sums
//	add up a team's sums, in its warps and then through shared memory, and run the epilogue
type thin struct {
	*matMul
	alongK       bool      // the lines run along k, and not along n
	quantized    *ir.Value // the argument whose blocks they are, if any
	lanes, lines int
}

// lineThreads is the fewest neighbouring threads that read one line. They cover 128 bytes, or a block of NF4.
const lineThreads = 8

// thinMatMul returns nil unless the kernel is one.
func (k *kernel) thinMatMul() *thin {
	if k.Func.Nest != ir.NestMatMul || !k.Anchor().IsThin() {
		return nil
	}
	t := &thin{matMul: k.newMatMul(k.Anchor()), lanes: maxLanes, lines: 4}
	t.alongK = t.b.liesAlongK()
	t.b.alongK = t.alongK
	if t.quantized = t.b.inBlocks(); t.quantized != nil {
		t.lines = 8 // a thread has only four bytes of each in flight
		return t
	}
	for _, read := range t.Reads(t.b.value, t.b.anyRow(t.unknown(t.b.along()))) {
		if read.Buffer.Kind.Bits() >= 32 && read.Buffer.Length >= t.k*t.n {
			t.lanes = loop.MaxAccess / 4
		}
	}
	t.lanes = dividing(t.lanes, t.b.along())
	return t
}

// step is how many terms and columns a thread takes in a step.
func (t *thin) step() (terms, columns int) {
	if t.alongK {
		return t.lanes, t.lines
	}
	return t.lines, t.lanes
}

// teams gives the smallest and the largest team in a block.
func (t *thin) teams(threads int) (least, most int) {
	if t.alongK {
		return lineThreads, threads
	}
	return 1, threads / lineThreads
}

// choose grows the team until enough loads are in flight to keep memory busy.
func (t *thin) choose() program.KernelSchedule {
	const threadsPerProcessor = 768
	terms, columns := t.step()
	teams := t.batch * index.CeilDiv(t.n, columns)
	team, most := t.teams(blockThreads)
	for team < most && 2*team*terms <= t.k && teams*team < threadsPerProcessor*t.target.Processors {
		team *= 2
	}
	return program.KernelSchedule{Warps: maxWarps, Team: team, Lanes: 1}
}

func (t *thin) check(c *schedule.Checker) {
	c.PowerOfTwo(&c.Warps, 1, maxWarps)
	least, most := t.teams(c.Warps * warpSize)
	c.PowerOfTwo(&c.Team, least, most)
}

// runs gives the positions of a line's ith vector. That of NF4 is two runs, which share their bytes.
func (t *thin) runs(i index.Index) []index.Index {
	if t.quantized == nil {
		return []index.Index{t.vector(i, t.lanes)}
	}
	block, part := t.split(i, t.b.along()/ir.NF4Block, lineThreads)
	front := block.Times(ir.NF4Block).Add(t.vector(part, t.lanes/2))
	return []index.Index{front, front.Plus(ir.NF4Block / 2)}
}

func (t *thin) nest() {
	terms, columns := t.step()
	team, teams := t.schedule.Team, t.threads/t.schedule.Team
	tiles := index.CeilDiv(t.n, teams*columns)
	t.launch(t.batch * tiles)
	item, tile := t.split(t.block, t.batch, tiles)
	member, slot := t.split(t.thread, team, teams)
	apart := teams // two members of a team are so many threads
	if t.alongK {
		slot, member = t.split(t.thread, teams, team)
		apart = 1
	}
	if t.quantized != nil {
		t.shuffleLevels(t.quantized)
	}
	zeros := slices.Repeat([]*loop.Value{t.Float(0)}, t.m*columns)
	sums := index.Fold(t.Builder, index.CeilDiv(t.k, team*terms), zeros, func(step index.Index, sums []*loop.Value) []*loop.Value {
		return t.addStep(slices.Clone(sums), item, t.spans(step.Times(team).Add(member), tile.Times(teams).Add(slot)))
	})
	if t.quantized != nil {
		t.Provide(t.quantized, nil)
	}

	inWarp := min(max(warpSize/apart, 1), team)
	for distance := apart; distance < apart*inWarp; distance *= 2 {
		for i, sum := range sums {
			sums[i] = t.Op(loop.Add, sum, t.exchange(sum, distance))
		}
	}
	points := t.m * teams * columns
	parts := t.Buffer(loop.Local, loop.F32, team/inWarp*points)
	part, follower := member.DivMod(t.Builder, inWarp)
	t.below(follower, 1, func(index.Index) {
		for i, sum := range sums {
			t.Store(part.Times(points).Add(t.columnOf(slot, i%columns)).Plus(i/columns*teams*columns).In(t.Builder, parts), sum)
		}
	})
	t.barrier()
	t.eachShared(points, func(point index.Index) {
		row, across := t.split(point, t.m, teams*columns)
		t.below(tile.Times(teams*columns).Add(across), t.n, func(column index.Index) {
			total := t.Load(point.In(t.Builder, parts), 1)
			for part := 1; part < team/inWarp; part++ {
				total = t.Op(loop.Add, total, t.Load(point.Plus(part*points).In(t.Builder, parts), 1))
			}
			t.Provide(t.product, func(index.Index) *loop.Value { return total })
			t.Point(item.Times(t.m).Add(row).Times(t.n).Add(column))
		})
	})
}

// columnOf says where in its block's tile a team's ith column is.
func (t *thin) columnOf(slot index.Index, i int) index.Index {
	if _, columns := t.step(); t.alongK || t.quantized == nil {
		return slot.Times(columns).Plus(i)
	}
	block, part := slot.DivMod(t.Builder, lineThreads)
	run := t.lanes / 2
	return block.Times(ir.NF4Block).Add(part.Times(run)).Plus(i/run*ir.NF4Block/2 + i%run)
}

// span is a run of elements of the right operand, and the sum to which its first belongs among a thread's for a row.
type span struct {
	k, column index.Index
	inside    *loop.Value // the condition, if any, that it is not past the end of k
	sum       int
}

// spans lists the ith terms of the jth columns that threads take. Past an edge they repeat the edge.
func (t *thin) spans(i, j index.Index) (spans []span) {
	vector, lines, across := i, j, t.n
	if !t.alongK {
		vector, lines, across = j, i, t.k
	}
	vector, vectorInside := vector.Confine(t.Builder, t.b.along()/t.lanes)
	for n := range t.lines {
		line, lineInside := lines.Times(t.lines).Plus(n).Confine(t.Builder, across)
		for r, run := range t.runs(vector) {
			if t.alongK {
				spans = append(spans, span{run, line, vectorInside, n})
			} else {
				spans = append(spans, span{line, run, lineInside, r * run.Lanes()})
			}
		}
	}
	return spans
}

func (t *thin) addStep(sums []*loop.Value, item index.Index, spans []span) []*loop.Value {
	for _, s := range spans {
		if at := t.b.flat(item, s.column, s.k); t.quantized == nil {
			t.At(t.b.value, at)
		} else {
			t.loadRun(t.Unpacks(t.b.value, at))
		}
	}
	t.syncWarp() // or else ptxas would save registers by starting those loads late, and few would be in flight
	_, columns := t.step()
	for _, s := range spans {
		lanes := max(s.k.Lanes(), s.column.Lanes())
		terms := func(o *operand, x index.Index) *loop.Value {
			v := t.Splat(t.At(o.value, o.flat(item, x, s.k)), lanes)
			if s.inside != nil {
				v = t.Select(s.inside, v, t.Float(0))
			}
			return v
		}
		right := terms(t.b, s.column)
		for row := range t.m {
			left := terms(t.a, index.Const(row))
			for lane := range lanes {
				i := row*columns + s.sum + lane%s.column.Lanes()
				sums[i] = t.MulAdd(t.Lane(left, lane), t.Lane(right, lane), sums[i])
			}
		}
	}
	return sums
}
