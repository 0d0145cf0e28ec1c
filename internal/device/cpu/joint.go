package cpu

import (
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

// JointArena is the memory of all the ranks of a program, with one copy of their common state.
type JointArena struct{ memory *mapping }

// NewJointArena returns one for a program that has common state. It must outlive the ranks' devices.
func NewJointArena(p *program.Program) (*JointArena, error) {
	memory, err := reserve(p.JointBytes())
	return &JointArena{memory}, err
}

// claim touches a rank's own part, and its share of the common one. Nobody has written to that yet, since a write waits for every rank.
func (a *JointArena) claim(p *program.Program, rank int) []byte {
	begin, end := program.Share{Index: rank, Of: p.Settings.Ranks}.Range(p.CommonBytes)
	touch(a.memory.bytes[begin:end])
	touch(runtime.Bytes(a.memory.bytes, p.Own(rank)))
	return a.memory.bytes
}

// Close frees the memory.
func (a *JointArena) Close() error { return a.memory.free() }
