// Package local joins ranks that are goroutines of one process. It moves data straight between their
// arenas, with no staging buffer.
//
// Each element is summed in rank order, so the bits depend neither on the kind of collective, nor on
// how tensors are bucketed, nor on who does the adding. That is anyone with nothing better to do: once
// every rank has started a collective, its chunks go to whichever ranks are waiting, in any subgroup,
// and to a background goroutine.
//
// Errors call a rank by its number in the group that [New] returned.
package local

import (
	"time"

	"github.com/dscc-dev/dscc/collective"
)

// Options tunes a group. No option but Add can change a result.
type Options struct {
	Add        collective.Adder // [collective.Add] if nil
	Background bool             // move data while the ranks compute; worth it when a core is spare
	Spin       time.Duration    // how long a waiting rank keeps its core before it sleeps
}

// New returns the members of a new group, in rank order. Each must be closed.
func New(ranks int, o Options) []collective.Group {
	if o.Add == nil {
		o.Add = collective.Add
	}
	w := &world{Options: o}
	w.idle.L = &w.mu
	names := make([]int, ranks)
	for rank := range names {
		names[rank] = rank
	}
	members := make([]collective.Group, ranks)
	for rank, m := range newGroup(w, names).members {
		members[rank] = m
	}
	if o.Background && ranks > 1 {
		go w.serve()
	}
	return members
}
