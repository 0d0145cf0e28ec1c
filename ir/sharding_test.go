package ir_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func meshOf(pipeline, node, data int) *ir.Mesh {
	return &ir.Mesh{
		Axes: []ir.MeshAxis{{Name: "pipeline", Size: pipeline}, {Name: "node", Size: node}, {Name: "data", Size: data}},
		Groups: []ir.Group{
			{Name: "p", Axes: []string{"pipeline"}}, {Name: "n", Axes: []string{"node"}}, {Name: "d", Axes: []string{"data"}},
			{Name: "replicas", Axes: []string{"node", "data"}}, {Name: "ends", Axes: []string{"pipeline"}, Stages: []int{0, pipeline - 1}},
		},
	}
}

func TestAGroupIsTheRanksThatDifferAlongItsAxes(t *testing.T) {
	m := meshOf(3, 2, 2)
	for _, c := range []struct {
		group string
		rank  int
		want  []int
	}{
		{"d", 7, []int{6, 7}}, {"n", 7, []int{5, 7}}, {"p", 7, []int{3, 7, 11}}, {"replicas", 5, []int{4, 5, 6, 7}},
		{"ends", 9, []int{1, 9}}, {"ends", 5, nil}, {ir.World, 5, ir.AxisRange(0, 12)},
	} {
		got := m.Members(c.group, c.rank)
		if !slices.Equal(got, c.want) || got != nil && (m.Size(c.group) != len(got) || got[m.Index(c.group, c.rank)] != c.rank) {
			t.Errorf("%q of rank %d: members %v, size %d, index %d; want %v", c.group, c.rank, got, m.Size(c.group), m.Index(c.group, c.rank), c.want)
		}
	}
}

// randomDeal returns a deal, which is plain half of the time, and the length of an axis that it fills.
func randomDeal(random *rand.Rand) (d ir.Deal, n int) {
	if random.IntN(2) == 0 {
		return d, random.IntN(7)
	}
	d.Units = 1 + random.IntN(5)
	for range 1 + random.IntN(3) {
		width := 1 + random.IntN(2)
		d.Widths, n = append(d.Widths, width), n+width*d.Units
	}
	return d, n * (1 + random.IntN(2))
}

// dealt lists the positions of an axis that one of some ranks stores, in order, with -1 for padding.
func dealt(d ir.Deal, n, ranks, index int) (stored []int) {
	share := (d.Units + ranks - 1) / ranks
	for segment, start := 0, 0; start < n; segment++ {
		width := d.Widths[segment%len(d.Widths)]
		for i := range share * width {
			if at := index*share*width + i; at < d.Units*width {
				stored = append(stored, start+at)
			} else {
				stored = append(stored, -1)
			}
		}
		start += d.Units * width
	}
	return stored
}

// Slices is compared with the definition, applied to one element at a time.
func TestSlicesGiveEachRankItsOwnElements(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		m := meshOf(1+random.IntN(3), 1+random.IntN(3), 1+random.IntN(3))
		groups := []string{"p", "n", "d", "", "", ""}
		random.Shuffle(len(groups), func(i, j int) { groups[i], groups[j] = groups[j], groups[i] })
		s, rank := ir.Sharding{Whole: ir.Shape{}, Group: groups[5]}, random.IntN(m.Ranks())
		var block ir.Shape
		var stored [][]int
		for axis, group := range groups[:random.IntN(4)] {
			deal, n := randomDeal(random)
			s.Whole, s.Split, s.Deals = append(s.Whole, n), append(s.Split, group), append(s.Deals, deal)
			stored = append(stored, dealt(s.DealOf(axis), n, m.Size(group), m.Index(group, rank)))
			block = append(block, len(stored[axis]))
		}
		shard, first := block, 0
		if s.Group != "" {
			shard = ir.Shape{(block.Size()+m.Size(s.Group)-1)/m.Size(s.Group) + random.IntN(2)}
			first = m.Index(s.Group, rank) * shard[0]
		}
		if err := m.CheckSharding(s, shard); err != nil {
			t.Fatalf("%+v as %v: %v", s, shard, err)
		}
		var want, got [][2]int
		wholeStrides, blockStrides := s.Whole.Strides(), block.Strides()
		for i := first; i < min(first+shard.Size(), block.Size()); i++ {
			whole, padding := 0, false
			for axis, stride := range blockStrides {
				at := stored[axis][i/stride%block[axis]]
				whole, padding = whole+at*wholeStrides[axis], padding || at < 0
			}
			if !padding {
				want = append(want, [2]int{whole, i - first})
			}
		}
		for slice := range m.Slices(s, shard, rank) {
			for i := range slice.Len {
				got = append(got, [2]int{slice.Whole + i, slice.Local + i})
			}
		}
		if !slices.Equal(got, want) || !slices.IsSortedFunc(got, func(a, b [2]int) int { return a[0] - b[0] }) {
			t.Fatalf("rank %d of %v holds %v of %+v as %v; want %v", rank, m.Axes, got, s, shard, want)
		}
	}
}

func TestShardingsMatchOnlyIfTheyDealAlike(t *testing.T) {
	with := func(deals ...ir.Deal) ir.Sharding {
		return ir.Sharding{Whole: ir.Shape{12}, Split: []string{"d"}, Deals: deals}
	}
	fused := with(ir.Deal{Units: 2, Widths: []int{4, 1, 1}})
	if !fused.Matches(fused) || !with().Matches(with(ir.Deal{})) || fused.Matches(with()) || fused.Matches(with(ir.Deal{Units: 2, Widths: []int{2}})) {
		t.Error("Matches must compare what the deals mean")
	}
}

const shardedText = `dscc 2

mesh ["data" = 2, "tensor" = 4]
group "replicas" over ["data"]
group "columns" over ["tensor"]

input @x : f32[2,8]
input @x entry "short" : f32[2,4]
param @w : f32[8] shard of [8,8] split ["", "columns"] in "replicas"
param @qkv : f32[8,12] shard of [8,36] split ["", "columns"] deals [plain, 3 of [8,2,2]]
param @base : bf16[2] frozen = f32 [1, 2]
pending @w : f32[8,2] shard of [8,8] split ["", "columns"] partial "replicas"
optimizer @m : f32[] kind "exp_avg" of "w" optional

func @forward phase "forward" {
  %0 = load input @x : f32[2,8] {shard of [4,8] split ["replicas", ""]}
  %1 = load param @w : f32[8]
  %2 = all_gather %1 group="replicas" purpose="weights" params=["w"] shapes=[[8,2]]
  %3 = wait %2
}

func @forward entry "short" phase "forward" {
  %0 = load input @x : f32[2,4] {partial "columns"}
}
`

func TestShardedTextRoundTripsAndIsVerified(t *testing.T) {
	if m, err := ir.Parse(shardedText); err != nil || m.String() != shardedText || m.Clone().String() != shardedText {
		t.Fatalf("%v\n%v", err, m)
	}
	for want, edit := range map[string][2]string{
		`there is no group "rows"`:            {`group="replicas"`, `group="rows"`},
		`shards of [8] in group "replicas"`:   {`shapes=[[8,2]]`, `shapes=[[8,3]]`},
		`do not cover [9,2]`:                  {`f32[8] shard of [8,8]`, `f32[8] shard of [9,8]`},
		`leaves [3,8], not [2,8]`:             {`shard of [4,8]`, `shard of [5,8]`},
		`mesh axis "tensor" is used twice`:    {`partial "replicas"`, `partial "columns"`},
		`a split needs a group`:               {`["replicas", ""]`, `["replicas"]`},
		`do not fill axis 1`:                  {`[8,2,2]`, `[8,2,1]`},
		`-3 units`:                            {`3 of`, `-3 of`},
		`deals need a split`:                  {`plain, `, ``},
		`must name a parameter of the module`: {`params=["w"]`, `params=["x"]`},
		`unknown purpose "fun"`:               {`"weights"`, `"fun"`},
		`it names "expert"`:                   {`over ["tensor"]`, `over ["expert"]`},
		`must span the pipeline`:              {`over ["tensor"]`, `over ["tensor"] stages [0]`},
		`leave from 1 to`:                     {`"tensor" = 4`, `"tensor" = 9223372036854775807`},
		`which is no parameter`:               {`of "w"`, `of "v"`},
		`unknown phase "sideways"`:            {`phase "forward"`, `phase "sideways"`},
		`input @x is not declared`:            {`@forward entry "short"`, `@forward entry "other"`},
	} {
		if _, err := ir.Parse(strings.Replace(shardedText, edit[0], edit[1], 1)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %s: got %v, want %s", edit[1], err, want)
		}
	}
}
