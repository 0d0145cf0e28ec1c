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

// Slices is compared with the definition, applied to one element at a time.
func TestSlicesGiveEachRankItsOwnElements(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		m := meshOf(1+random.IntN(3), 1+random.IntN(3), 1+random.IntN(3))
		groups := []string{"p", "n", "d", "", "", ""}
		random.Shuffle(len(groups), func(i, j int) { groups[i], groups[j] = groups[j], groups[i] })
		s, rank := ir.Sharding{Whole: ir.Shape{}, Group: groups[5]}, random.IntN(m.Ranks())
		var block ir.Shape
		for _, group := range groups[:random.IntN(4)] {
			n := random.IntN(7)
			s.Whole, s.Split, block = append(s.Whole, n), append(s.Split, group), append(block, (n+m.Size(group)-1)/m.Size(group))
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
		for i := range s.Whole.Size() {
			local, held := -first, true
			for axis, stride := range s.Whole.Strides() {
				at := i / stride % s.Whole[axis]
				local, held = local+at%block[axis]*block.Strides()[axis], held && at/block[axis] == m.Index(s.Split[axis], rank)
			}
			if held && 0 <= local && local < shard.Size() {
				want = append(want, [2]int{i, local})
			}
		}
		for slice := range m.Slices(s, shard, rank) {
			for i := range slice.Len {
				got = append(got, [2]int{slice.Whole + i, slice.Local + i})
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("rank %d of %v holds %v of %+v as %v; want %v", rank, m.Axes, got, s, shard, want)
		}
	}
}

const shardedText = `dscc 2

mesh ["data" = 2, "tensor" = 4]
group "replicas" over ["data"]
group "columns" over ["tensor"]

input @x : f32[2,8]
input @x entry "short" : f32[2,4]
param @w : f32[8] shard of [8,8] split ["", "columns"] in "replicas"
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
