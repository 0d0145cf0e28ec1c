// Package overlap refuses an output that would destroy an input or another output.
package overlap

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
)

// Files is the paths that a run reads or writes. Its zero value is ready for use. Empty paths are ignored.
type Files struct {
	kept []file // the inputs, and the outputs so far
}

type file struct {
	role, name string      // as a message gives them, such as "the data" and "train.npz"
	path       string      // with every link followed
	info       fs.FileInfo // nil if nothing is there
}

func find(role, name string) file {
	info, _ := os.Stat(name)
	return file{role, name, atomicfile.Resolve(name), info}
}

func (f file) is(g file) bool {
	if f.info == nil || g.info == nil {
		return f.path == g.path
	}
	return os.SameFile(f.info, g.info) && f.info.Mode()&fs.ModeCharDevice == 0 // any number may share /dev/null or a terminal
}

func (f file) holds(g file) bool {
	below, err := filepath.Rel(f.path, g.path)
	return err == nil && filepath.IsLocal(below)
}

// Read adds some inputs.
func (s *Files) Read(role string, names ...string) {
	for _, name := range names {
		if name != "" {
			s.kept = append(s.kept, find(role, name))
		}
	}
}

// Write adds an output that replaces whatever is at name, a file or a whole folder. It refuses one that would take anything added before.
func (s *Files) Write(role, name string) error {
	if name == "" {
		return nil
	}
	output := find(role, name)
	for _, f := range s.kept {
		if output.is(f) || output.holds(f) && output.path != f.path {
			return badinput.Errorf("%s %s would overwrite %s %s; choose another path", role, name, f.role, f.name)
		}
	}
	s.kept = append(s.kept, output)
	return nil
}

// Has reports whether a path is one of those that were added.
func (s *Files) Has(name string) bool { return slices.ContainsFunc(s.kept, find("", name).is) }
