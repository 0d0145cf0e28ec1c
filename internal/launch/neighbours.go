package launch

import (
	"bytes"
	"context"
	"crypto/sha256"
	"os"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/launch/affinity"
	"github.com/dscc-dev/dscc/ir"
)

// Neighbours is how a process shares its machine with the job's others. It is zero if there are no others.
type Neighbours struct {
	OnHost    int // ranks on this machine, this one included
	LocalRank int // this one's rank among them, from 0
	OnCores   int // those that may run on any of this process's cores
}

// FindNeighbours asks the processes themselves, since each launcher has its own variables, and none reports the CPU affinity.
func FindNeighbours(ctx context.Context, group collective.Group) (Neighbours, error) {
	name, _ := os.Hostname()
	host, cores := sha256.Sum256([]byte(name)), affinity.Mask()
	own := slices.Concat(host[:], cores)
	all := make([]byte, len(own)*group.Size())
	if err := exchange(ctx, group, &collective.Call{Kind: collective.AllGather, DType: ir.I32, In: [][]byte{own}, Out: [][]byte{all}}); err != nil {
		return Neighbours{}, err
	}
	var n Neighbours
	for rank := range group.Size() {
		theirs, here := bytes.CutPrefix(all[rank*len(own):][:len(own)], host[:])
		if !here {
			continue
		}
		if rank == group.Rank() {
			n.LocalRank = n.OnHost
		}
		if n.OnHost++; affinity.Overlap(cores, theirs) {
			n.OnCores++
		}
	}
	return n, nil
}

func exchange(ctx context.Context, group collective.Group, call *collective.Call) error {
	h, err := group.Start(call)
	if err != nil {
		return err
	}
	return group.Wait(ctx, h)
}
