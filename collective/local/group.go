package local

import (
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/collective"
)

// group is a set of ranks with its own sequence of collectives.
type group struct {
	world   *world
	names   []int // by rank: its number in the world
	members []*member

	inFlight []*exchange
	spare    []*exchange // finished ones, kept so that a steady step allocates nothing

	end   collective.Handle // the first collective that can never finish, for a member left without starting it
	ended error             // says who that was
}

func newGroup(w *world, names []int) *group {
	g := &group{world: w, names: names, end: math.MaxUint64}
	for rank := range names {
		g.members = append(g.members, &member{group: g, rank: rank, alarm: newAlarm()})
	}
	w.groups, w.members = append(w.groups, g), w.members+len(names)
	return g
}

// pick returns the names of some ranks.
func (g *group) pick(ranks []int) []int {
	names := make([]int, len(ranks))
	for i, rank := range ranks {
		names[i] = g.names[rank]
	}
	return names
}

// split makes a subgroup, and leaves a membership with each of its ranks to be asked for.
func (g *group) split(ranks, names []int) {
	for i, child := range newGroup(g.world, names).members {
		parent := g.members[ranks[i]]
		parent.unasked = append(parent.unasked, child)
		if parent.closed {
			child.close()
		}
	}
}

func (g *group) find(h collective.Handle) *exchange {
	for _, x := range g.inFlight {
		if x.handle == h {
			return x
		}
	}
	return nil
}

func (g *group) open(h collective.Handle) *exchange {
	if len(g.spare) == 0 {
		g.spare = append(g.spare, &exchange{calls: make([]collective.Call, len(g.names)), pending: make([]bool, len(g.names))})
	}
	x := g.spare[len(g.spare)-1]
	g.spare = g.spare[:len(g.spare)-1]
	*x = exchange{group: g, handle: h, calls: x.calls, pending: x.pending}
	g.inFlight = append(g.inFlight, x)
	return x
}

// release records that a rank has seen x finish. The last rank to do so recycles it.
func (g *group) release(x *exchange, rank int) {
	x.pending[rank] = false
	if !slices.Contains(x.pending, true) {
		clear(x.calls)
		i := slices.Index(g.inFlight, x)
		g.inFlight, g.spare = slices.Delete(g.inFlight, i, i+1), append(g.spare, x)
	}
}

// absentees is a clause that names the ranks which have not started a collective, if any.
func (g *group) absentees(h collective.Handle) string {
	var names []int
	for _, m := range g.members {
		if m.next <= h {
			names = append(names, m.name())
		}
	}
	if len(names) == 0 {
		return ""
	}
	return fmt.Sprintf(", which ranks %v had not started", names)
}
