package driver

import (
	"bytes"
	"context"
	"crypto/sha256"
	"os"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/affinity"
	"github.com/dscc-dev/dscc/ir"
)

// neighbours is how a process shares its machine with the job's others. It is zero if there are no others.
type neighbours struct {
	onHost  int // ranks on this machine, this one included
	place   int // this one's among them, from 0
	onCores int // those that may run on any of this process's cores
}

// findNeighbours asks the processes themselves, since each launcher tells in its own way, and none tells how it has bound them.
func findNeighbours(ctx context.Context, group collective.Group) (neighbours, error) {
	name, _ := os.Hostname()
	host, cores := sha256.Sum256([]byte(name)), affinity.Mask()
	own := slices.Concat(host[:], cores)
	all := make([]byte, len(own)*group.Size())
	if err := exchange(ctx, group, &collective.Call{Kind: collective.AllGather, DType: ir.I32, In: [][]byte{own}, Out: [][]byte{all}}); err != nil {
		return neighbours{}, err
	}
	var n neighbours
	for rank := range group.Size() {
		theirs, here := bytes.CutPrefix(all[rank*len(own):][:len(own)], host[:])
		if !here {
			continue
		}
		if rank == group.Rank() {
			n.place = n.onHost
		}
		if n.onHost++; affinity.Overlap(cores, theirs) {
			n.onCores++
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
