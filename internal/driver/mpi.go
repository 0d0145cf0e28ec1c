package driver

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// runOverMPI is Run for one of a launcher's processes, inside a Session.
func (p *Program) runOverMPI(ctx context.Context, o RunOptions, rank rankFunc) (err error) {
	world, err := launch.Join(ctx, p.layout.Settings.Timeout())
	if err != nil {
		return err
	}
	add := collective.Adder(collective.Add) // until there is generated code
	group := world.Group(func(dtype ir.DType, dst, src []byte) { add(dtype, dst, src) })
	defer func() {
		if err != nil {
			group.Abort(err)
		}
		err = errors.Join(err, group.Close())
	}()
	if o.neighbours, err = p.handshake(ctx, o, group); err != nil {
		return err
	}
	if err := p.compareCode(ctx, group); err != nil {
		return err
	}
	launch.KeepProcessorsIdle(2) // the thread that serves MPI takes one
	return p.runRanks(ctx, o, rank, func(transport local.Options) []collective.Group {
		if transport.Add != nil {
			add = transport.Add
		}
		return []collective.Group{group}
	})
}

// handshake makes sure that the processes are one job, before any of them compiles for it or takes its memory.
func (p *Program) handshake(ctx context.Context, o RunOptions, group collective.Group) (launch.Neighbours, error) {
	facts, err := p.facts(o)
	if err != nil {
		return launch.Neighbours{}, err
	}
	ctx, cancel := launch.WithTimeout(ctx, p.layout.Settings.Timeout())
	defer cancel()
	if err := launch.Agree(ctx, group, facts); err != nil {
		return launch.Neighbours{}, err
	}
	return launch.FindNeighbours(ctx, group)
}

// compareCode refuses a job in which only some hosts have LLVM. The interpreter adds in another order, so replicas would drift apart.
func (p *Program) compareCode(ctx context.Context, group collective.Group) error {
	if _, err := p.prepare(ctx); err != nil {
		return err
	}
	ctx, cancel := launch.WithTimeout(ctx, p.layout.Settings.Timeout())
	defer cancel()
	return launch.Agree(ctx, group, launch.Facts{launch.LLVMFact: map[bool]string{false: "present", true: "missing"}[p.interpreted]})
}

// facts is all that the processes of a job must agree on, by name. The weights are not among them: rank 0's count.
func (p *Program) facts(o RunOptions) (launch.Facts, error) {
	keys, err := ConfigKeys(p.config)
	if err != nil {
		return nil, err
	}
	layout, hash := *p.layout, sha256.New()
	layout.Settings = program.Settings{}              // the config has them
	layout.Kernels, layout.Target.CacheBytes = nil, 0 // hosts may block for different caches, which changes no result
	if err := json.NewEncoder(hash).Encode(layout); err != nil {
		return nil, err
	}
	hash.Write([]byte(p.final.Outline()))
	for _, g := range p.globals() {
		if g.Role == ir.Constant && g.Init != nil {
			hash.Write(g.Literal().Data)
		}
	}
	facts := launch.Facts{launch.ProgramFact: fmt.Sprintf("%.8x", hash.Sum(nil)), launch.TargetFact: p.Target().String(), option.Seed.String(): fmt.Sprint(o.Seed)}
	maps.Copy(facts, keys)
	maps.Copy(facts, o.Same)
	return facts, nil
}
