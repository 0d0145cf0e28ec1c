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

// Model is the origin of the weights that come with a model: from its file, its compiled folder or its seed.
var Model = Origin{Lasting: true}

// OriginOf returns the origin of a source.
func OriginOf(s ir.Source) Origin {
	if known, ok := s.(interface{ origin() Origin }); ok {
		return known.origin()
	}
	return Origin{}
}

// Mapped is a source for a tensor that may lie in a mapped file. Reading it leaves none of the file resident, and is an
// error if the file has changed. The source keeps owner reachable, which may be what unmaps the file, or nil.
func Mapped(t *ir.Tensor, origin Origin, owner any) ir.Source { return &mapped{t, origin, owner} }

type mapped struct {
	tensor *ir.Tensor
	from   Origin
	owner  any
}

func (m *mapped) Stored() ir.Type { return m.tensor.Type }

func (m *mapped) ReadAt(dst []byte, first int) error {
	defer runtime.KeepAlive(m.owner)
	return mapfile.Copy(dst, elements(m.tensor.Data, m.tensor.DType, first, countIn(dst, m.tensor.DType)))
}

func (m *mapped) origin() Origin { return m.from }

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
