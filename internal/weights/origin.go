package weights

import (
	"runtime"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/ir"
)

// Origin says where a later run can find a source's values. A checkpoint need not hold a frozen parameter whose
// origin lasts. The zero value is that of values in memory, in a pipe, or in another checkpoint, which may be pruned.
type Origin struct {
	Lasting bool
	File    string // the absolute path of the file of weights; empty if they are the model's own
}

// Model is the origin of the weights that come with a model: from its file or its seed.
var Model = Origin{Lasting: true}

// OriginOf returns the origin of a source as of now. That of a file ends once the file no longer has the values.
func OriginOf(s ir.Source) Origin {
	if known, ok := s.(interface{ origin() Origin }); ok {
		return known.origin()
	}
	return Origin{}
}

// Mapped is a source for a tensor that may lie in a mapped file. Reading it leaves none of the file resident, and is an
// error if the file has changed, unless an earlier read shows that the values have not.
// The source keeps owner reachable, which may be what unmaps the file, or nil.
func Mapped(t *ir.Tensor, origin Origin, owner any) ir.Source { return &mapped{t, origin, owner} }

type mapped struct {
	tensor *ir.Tensor
	from   Origin
	owner  any
}

func (m *mapped) Stored() ir.Type { return m.tensor.Type }

func (m *mapped) ReadAt(dst []byte, first int) error {
	defer runtime.KeepAlive(m.owner)
	return mapfile.Copy(dst, m.tensor.Data, ir.TypeOf(m.tensor.DType, first).Bytes())
}

func (m *mapped) origin() Origin {
	defer runtime.KeepAlive(m.owner)
	if !m.from.Lasting || mapfile.Gone(m.tensor.Data) {
		return Origin{}
	}
	return m.from
}

// Backed returns a source with the origin of s that does not depend on the file of s, given a spare with the same values.
func Backed(s, spare ir.Source) ir.Source {
	switch s := s.(type) {
	case *seeded:
		return s
	case backed:
		return backed{spare, s.original}
	}
	if !OriginOf(s).Lasting {
		s = nil
	}
	return backed{spare, s}
}

type backed struct {
	ir.Source
	original ir.Source // nil if its origin does not last
}

func (b backed) origin() Origin { return OriginOf(b.original) }

// InPlace calls use with some sources as whole, read-only tensors. Those in a file are not copied, and it is an error if that changes meanwhile.
func InPlace(sources map[string]ir.Source, use func(map[string]*ir.Tensor) error) (err error) {
	defer runtime.KeepAlive(sources)
	tensors, inFiles := map[string]*ir.Tensor{}, [][]byte{}
	for name, s := range sources {
		if m, ok := s.(*mapped); ok {
			tensors[name], inFiles = m.tensor, append(inFiles, m.tensor.Data)
		} else if tensors[name], err = ir.ReadAll(s); err != nil {
			return err
		}
	}
	return mapfile.WatchBytes(inFiles...).Read(func() error { return use(tensors) })
}
