package weights

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// File is a set of weights by name, from wherever they were kept.
type File struct {
	Path     string // of the file, the index or the checkpoint; for messages
	Tensors  map[string]ir.Source
	Metadata map[string]string // a file's, or a checkpoint's notes

	// Frozen is the parameters that a checkpoint names and does not hold.
	Frozen []Reference
	// Early says that the first release may have written them. It saved no buffer that it took for a constant.
	Early bool
}

// Reference names a frozen parameter by the hash of its values in float32.
type Reference struct {
	Name  string   `json:"name"`
	Shape ir.Shape `json:"shape"`
	Hash  Hash     `json:"hash"`
	File  string   `json:"file,omitempty"` // see [Origin]
}

// Matches reports whether a source, which may be nil, has the values that r names.
func (r Reference) Matches(s ir.Source) (bool, error) {
	if s == nil || !Fits(s, ir.Type{DType: ir.F32, Shape: r.Shape}) {
		return false, nil
	}
	hash, err := HashOf(As(s, ir.F32))
	return hash == r.Hash && err == nil, err
}

// Describe lists the names of some references, and the files of weights that they were read from.
func Describe(references []Reference) (names, files []string) {
	for _, r := range references {
		if names = append(names, r.Name); r.File != "" && !slices.Contains(files, r.File) {
			files = append(files, r.File)
		}
	}
	return names, files
}
