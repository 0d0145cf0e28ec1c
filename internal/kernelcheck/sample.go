package kernelcheck

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// A kernel is compared at all the points of its domain, or until it has had so many, or so much of the evaluator's work.
// That takes a core about a fifth of a second. A chain gets more, as one of its rows needs every key and value.
const (
	maxPoints    = 1 << 16
	maxWork      = 1 << 24
	maxChainWork = 1 << 26
)

// sample is what one element of a result may be.
type sample struct {
	at int
	bounds
}

// sampler sees a kernel's domain as a batch of matrices, and takes a grid of points in some of them. A row or a
// column costs far more than a point, as it brings its own operands of a matmul, or its own reductions.
type sampler struct {
	*evaluator
	batch, rows, columns  int
	tileRows, tileColumns int // of the kernel's schedule; 0 if it has no tiles
	inUse                 int // points, which is all of them unless the kernel is ragged
	points                int // so far
	found                 []map[int]bounds
}

func takeSamples(e *evaluator, schedule program.KernelSchedule) [][]sample {
	s := &sampler{evaluator: e, batch: 1, tileRows: schedule.TileRows, tileColumns: schedule.TileColumns, inUse: e.pointsInUse()}
	for range e.kernel.Results {
		s.found = append(s.found, map[int]bounds{})
	}
	switch domain := e.kernel.Domain; e.kernel.Nest {
	case ir.NestMap:
		s.columns = min(domain[0], 4096)
		s.rows = (domain[0] + s.columns - 1) / s.columns
	case ir.NestRows:
		s.rows, s.columns = domain[0], domain[1]
	case ir.NestScatter:
		s.rows = e.kernel.Args()[0].Dim(0)
		s.columns = domain[0] / s.rows
	default:
		s.batch, s.rows, s.columns = domain[0], domain[1], domain[2]
	}
	s.takeGrids()
	for _, point := range append(s.updatedPoints(), s.inUse-1, s.inUse-2, s.inUse-8) {
		s.take(point)
	}
	samples := make([][]sample, len(s.found))
	for i, found := range s.found {
		if result := e.kernel.Results[i]; !s.followsPoints(result) {
			s.takeApart(i, result)
		}
		for _, at := range slices.Sorted(maps.Keys(found)) {
			samples[i] = append(samples[i], sample{at, found[at]})
		}
	}
	return samples
}

func (e *evaluator) pointsInUse() int {
	all, args := e.kernel.Domain.Size(), e.kernel.Args()
	if !e.kernel.Ragged {
		return all
	}
	counts, rows := args[len(args)-1], e.kernel.Results[0].Dim(0)
	return all / rows * min(int(total(ir.I32, counts.Size(), e.of[counts]).least), rows)
}

// updatedPoints lists some that a scatter adds to, which a grid over a large table would seldom meet.
func (s *sampler) updatedPoints() (points []int) {
	for _, v := range s.kernel.Values {
		if v.Op != ir.OpScatterAdd {
			continue
		}
		indices := newAxis(v.Args[1].Size(), 0)
		for i := 0; i < 256 && !indices.isSpent(); i++ {
			row, _ := rowOf(v, s.of[v.Args[1]](indices.next()))
			points = append(points, row*s.columns+i*goldenStride(s.columns)%s.columns)
		}
	}
	return points
}

// followsPoints reports whether each point of the domain has one element of a result. The sums of a matmul's operand do not.
func (s *sampler) followsPoints(result *ir.Value) bool {
	n := result.Size()
	return n == s.kernel.Domain.Size() || s.kernel.Nest != ir.NestMatMul && n == s.batch*s.rows || s.kernel.SumsColumns(result)
}

// takeApart samples a result that does not follow the points.
func (s *sampler) takeApart(i int, result *ir.Value) {
	for positions := newAxis(result.Size(), 0); !positions.isSpent() && len(positions.taken) < maxPoints/8; {
		at := positions.next()
		s.found[i][at] = s.of[result](at)
	}
}

// take evaluates the results at a point.
func (s *sampler) take(point int) {
	if s.points++; point < 0 || point >= s.inUse {
		return
	}
	for i, result := range s.kernel.Results {
		if !s.followsPoints(result) {
			continue
		}
		share := s.kernel.Domain.Size() / result.Size()
		at := point / share
		if s.kernel.SumsColumns(result) { // each element needs a whole run of rows, so a large kernel gets only the first and the last
			run := point / s.columns / share
			if at = run*s.columns + point%s.columns; run > 0 && run < s.rows/share-1 && s.inUse > maxPoints {
				continue
			}
		}
		if _, taken := s.found[i][at]; !taken {
			s.found[i][at] = s.of[result](at)
		}
	}
}

// takeGrids shares the budget among several matrices, if there are several.
func (s *sampler) takeGrids() {
	work := maxWork
	if s.kernel.Nest == ir.NestChain {
		work = maxChainWork
	}
	for matrices := newAxis(s.batch, 0); !matrices.isSpent() && s.work < work && s.points < maxPoints; {
		lastWork, lastPoint := s.work+work/min(s.batch, 2), s.points+maxPoints/min(s.batch, 8)
		s.takeGrid(matrices.next(), func() bool { return s.work >= lastWork || s.points >= lastPoint })
	}
}

// takeGrid adds rows and columns in turn, so that each kind gets half of the budget, until it has all or enough.
func (s *sampler) takeGrid(matrix int, enough func() bool) {
	rows, columns := newAxis(s.rows, s.tileRows), newAxis(s.columns, s.tileColumns)
	if !slices.ContainsFunc(s.kernel.Results, func(r *ir.Value) bool { return r.Size() > s.batch*s.rows }) {
		columns = newAxis(1, 0)
	}
	spent := func() int { return s.work + s.points*(maxWork/maxPoints) }
	for (!rows.isSpent() || !columns.isSpent()) && !enough() {
		before := spent()
		if rows.goesBefore(columns) {
			row := rows.next()
			for _, column := range columns.taken {
				s.take((matrix*s.rows+row)*s.columns + column)
			}
			rows.cost += spent() - before + 1
		} else {
			column := columns.next()
			for _, row := range rows.taken {
				s.take((matrix*s.rows+row)*s.columns + column)
			}
			columns.cost += spent() - before + 1
		}
	}
}

// axis hands out each position below n once: the ends, the edges of the first tile and of the last, one in every tile,
// and then the rest. Steps of the golden ratio spread each of the last two kinds evenly, however early they are cut off.
type axis struct {
	n, tile, tiles int
	edges          []int
	step, cost     int
	taken          []int
	isTaken        map[int]bool
}

func newAxis(n, tile int) *axis {
	a := &axis{n: n, tile: tile, edges: []int{n - 1, 0}, isTaken: map[int]bool{}}
	if tile > 0 {
		a.tiles = (n + tile - 1) / tile
		last := (a.tiles - 1) * tile
		a.edges = append(a.edges, last, last-1, tile, tile-1)
	}
	return a
}

func (a *axis) isSpent() bool { return len(a.taken) == a.n }

// lacksTiles reports whether a has yet to reach some of its tiles.
func (a *axis) lacksTiles() bool { return a.tiles > 0 && a.step < len(a.edges)+a.tiles }

// goesBefore reports whether a should grow next. Once one has enough positions to tell a tile's fragments apart,
// it waits for the other to reach every tile.
func (a *axis) goesBefore(b *axis) bool {
	waits := func(a, b *axis) bool {
		return a.isSpent() || len(a.taken) >= 32 && !a.lacksTiles() && b.lacksTiles() && !b.isSpent()
	}
	return !waits(a, b) && (waits(b, a) || cmp.Or(cmp.Compare(a.cost, b.cost), cmp.Compare(len(a.taken), len(b.taken))) <= 0)
}

func (a *axis) next() int {
	for {
		var at int
		switch i := a.step - len(a.edges); {
		case i < 0:
			at = a.edges[a.step]
		case i < a.tiles:
			first := i * goldenStride(a.tiles) % a.tiles * a.tile
			at = first + (i+1)*goldenStride(a.tile)%min(a.tile, a.n-first)
		default:
			at = (i - a.tiles) * goldenStride(a.n) % a.n
		}
		if a.step++; 0 <= at && at < a.n && !a.isTaken[at] {
			a.isTaken[at], a.taken = true, append(a.taken, at)
			return at
		}
	}
}

// goldenStride is near n over the golden ratio, and has no factor in common with n.
func goldenStride(n int) int {
	for stride := int(float64(n) / math.Phi); ; stride++ {
		a, b := stride, n
		for b != 0 {
			a, b = b, a%b
		}
		if a == 1 {
			return stride
		}
	}
}
