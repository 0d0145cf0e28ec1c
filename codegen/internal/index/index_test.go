package index

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// machine runs the integer ops that this package builds, for one lane.
type machine struct {
	lane   int
	values map[*loop.Value]int
	stored [][2]int // an index and a value
}

func (m *machine) run(block *loop.Block) {
	for _, v := range block.Values {
		var args [3]int
		for i, arg := range v.Args {
			args[i] = m.values[arg]
		}
		x, y := args[0], args[1]
		switch v.Op {
		case loop.Store:
			m.stored = append(m.stored, [2]int{x + int(v.Imm), y})
		case loop.For:
			for i := x; i < y; i += int(v.Imm) {
				m.values[v.Body.Params[0]] = i
				m.run(v.Body)
			}
		case loop.If:
			m.run([]*loop.Block{v.Else, v.Body}[x])
		default:
			if m.values[v] = m.compute(v, x, y, args[2]); v.Kind == loop.I32 {
				m.values[v] = int(int32(m.values[v]))
			}
		}
	}
}

func (m *machine) compute(v *loop.Value, x, y, z int) int {
	truth := map[bool]int{true: 1}
	switch v.Op {
	case loop.Const:
		return int(v.Imm)
	case loop.Ramp:
		return m.lane
	case loop.Shuffle: // only splats are built
		return x
	case loop.Convert:
		return x
	case loop.Add:
		return x + y
	case loop.Mul:
		return x * y
	case loop.DivUnsigned:
		return int(uint(x) / uint(y))
	case loop.Eq:
		return truth[x == y]
	case loop.Lt:
		return truth[x < y]
	case loop.Select:
		return []int{z, y}[x]
	}
	panic(fmt.Sprint("unexpected op ", v.Op))
}

// expression is an index, beside its value at each point by plain arithmetic.
type expression struct {
	Index
	want []int
}

// space is two loop counters and the lanes of a vector, and every point that they reach.
type space struct {
	*testing.T
	*loop.Builder
	random   *rand.Rand
	counters [2]*loop.Value
	points   [][3]int
	made     []expression
}

func newSpace(t *testing.T, seed uint64) *space {
	s := &space{T: t, Builder: loop.NewBuilder("k"), random: rand.New(rand.NewPCG(seed, 0))}
	s.IsGPU = seed%2 == 1
	s.counters = [2]*loop.Value{s.Param(), s.Param()}
	rows, columns, lanes := 1+s.random.IntN(5), 1+s.random.IntN(6), 1<<s.random.IntN(3)
	s.made = []expression{{Index: Of(s.counters[0], rows)}, {Index: Of(s.counters[1], columns)}, {Index: Lanes(s.Builder, lanes)}}
	for n := range rows * columns * lanes {
		point := [3]int{n / lanes / columns, n / lanes % columns, n % lanes}
		s.points = append(s.points, point)
		for i := range point {
			s.made[i].want = append(s.made[i].want, point[i])
		}
	}
	s.add(s.made[0].Times(columns).Add(s.made[1].Index).Times(lanes).Add(s.made[2].Index), func(n int) int { return n })
	return s
}

// evaluate runs the code built so far, and returns v at each point.
func (s *space) evaluate(v *loop.Value) (got []int) {
	m := machine{values: map[*loop.Value]int{}}
	for _, point := range s.points {
		m.values[s.counters[0]], m.values[s.counters[1]], m.lane = point[0], point[1], point[2]
		m.run(s.Kernel.Body)
		got = append(got, m.values[v])
	}
	return got
}

// add checks the value, the bounds and the address of x, and lets later steps use it.
func (s *space) add(x Index, want func(point int) int) {
	s.Helper()
	address := x.In(s.Builder, nil)
	got, bases := s.evaluate(x.Value(s.Builder, loop.I64)), s.evaluate(address.Base)
	for n, point := range s.points {
		element := bases[n] + address.Offset
		if gcd(element, address.Unit) != address.Unit {
			s.Fatalf("at %v, %v addresses %d, which is no multiple of %d", point, x, element, address.Unit)
		}
		if address.Base.Lanes == 1 && x.Lanes() > 1 {
			element += point[2]
		}
		if got[n] != want(n) || element != want(n) || got[n] < x.lo || got[n] > x.hi {
			s.Fatalf("at %v, %v in [%d, %d] is %d and addresses %d; want %d", point, x, x.lo, x.hi, got[n], element, want(n))
		}
	}
	s.made = append(s.made, expression{x, got})
}

func (s *space) pick() expression {
	return s.made[max(s.random.IntN(len(s.made)), s.random.IntN(len(s.made)))]
}

func (s *space) step() {
	x, y := s.pick(), s.pick()
	n, signed := []int{1, 2, 3, 4, 6, 8, 12}[s.random.IntN(7)], s.random.IntN(17)-8
	quotient := func(at int) int { return int(math.Floor(float64(x.want[at]) / float64(n))) }
	switch s.random.IntN(6) {
	case 0:
		s.add(x.Plus(signed), func(at int) int { return x.want[at] + signed })
	case 1:
		s.add(x.Times(signed).Add(y.Index), func(at int) int { return x.want[at]*signed + y.want[at] })
	case 2:
		s.add(x.Div(s.Builder, n), quotient)
	case 3, 4:
		q, r := x.DivMod(s.Builder, n)
		s.add(q, quotient)
		s.add(r, func(at int) int { return x.want[at] - n*quotient(at) })
	case 5:
		s.confine(x, n)
	}
}

func (s *space) confine(x expression, n int) {
	confined, condition := x.Confine(s.Builder, n)
	got, holds := s.evaluate(confined.Value(s.Builder, loop.I64)), s.evaluate(condition)
	for at, want := range x.want {
		inside := 0 <= want && want < n
		if got[at] < 0 || got[at] >= n || inside && (got[at] != want || x.Misses(n)) || inside != (condition == nil || holds[at] == 1) {
			s.Fatalf("%v is %d; confined to [0, %d) it is %d, on the condition %d", x.Index, want, n, got[at], holds[at])
		}
	}
	s.add(confined, func(at int) int { return got[at] })
}

func TestAlgebraAgreesWithArithmetic(t *testing.T) {
	for seed := range uint64(500) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			s := newSpace(t, seed)
			for range 10 {
				s.step()
			}
		})
	}
}

func TestAGPUKeepsLargeIndicesIn64Bits(t *testing.T) {
	for _, stride := range []int{1<<29 - 1, 1 << 29, 1 << 31, -1 << 30} {
		s := newSpace(t, 1)
		flat := s.made[3]
		x := flat.Times(stride)
		s.add(x, func(at int) int { return flat.want[at] * stride })
		s.add(x.Div(s.Builder, 7), func(at int) int { return floorDiv(flat.want[at]*stride, 7) })
		if s.confine(s.made[4], 1<<30); len(s.points) < 5 {
			t.Fatalf("%d points cannot overflow", len(s.points))
		}
	}
}

func TestAReshapeCancels(t *testing.T) {
	b := loop.NewBuilder("k")
	flat := Of(b.Param(), 15).Times(8).Add(Lanes(b, 8))
	for _, shape := range [][]int{{120}, {15, 8}, {2, 3, 4, 5}, {1, 40, 1, 3}} {
		if got := Flatten(flat.Unflatten(b, shape), shape); got.String() != flat.String() {
			t.Errorf("through %v, %v became %v", shape, flat, got)
		}
	}
}

func TestAVectorInsideARowStaysTogether(t *testing.T) {
	b := loop.NewBuilder("k")
	at := Of(b.Param(), 12).Times(4).Add(Lanes(b, 4)).Unflatten(b, []int{6, 8})
	if at[0].Varies() || at[1].In(b, nil).Base.Lanes != 1 {
		t.Errorf("the row is %v and the column %v", at[0], at[1])
	}
	if shifted, _ := at[1].Plus(-4).Confine(b, 4); shifted.In(b, nil).Base.Lanes != 1 {
		t.Errorf("an edge between vectors scattered the lanes: %v", shifted)
	}
	if transposed := Flatten([]Index{at[1], at[0]}, []int{8, 6}); transposed.In(b, nil).Base.Lanes != 4 {
		t.Errorf("%v was taken for neighbours", transposed)
	}
}

func TestChunksCoverTheRangeOnce(t *testing.T) {
	for n := 1; n <= 13; n++ {
		for size := 1; size <= 5; size++ {
			b, want := loop.NewBuilder("k"), [][2]int{}
			for start := 0; start < n; start += size {
				want = append(want, [2]int{start, min(size, n-start)})
			}
			buffer := b.Buffer(loop.Output, loop.I64, n)
			record := func(start Index, size int) { b.Store(start.In(b, buffer), b.Index(size)) }
			Chunks(b, n, size, record)
			Each(b, CeilDiv(n, size), func(i Index) { Chunk(b, i, n, size, record) })
			m := machine{values: map[*loop.Value]int{}}
			if m.run(b.Kernel.Body); !slices.Equal(m.stored, slices.Concat(want, want)) {
				t.Errorf("%d by %d: got %v, want %v twice", n, size, m.stored, want)
			}
		}
	}
}
