// Package modelfolder writes the folders that other tools load: a model for transformers, or an adapter for PEFT.
// People keep logs, checkpoints and notes in such a folder, so it lists the files that dscc wrote, and only those are ever replaced.
package modelfolder

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
)

// listFile names dscc's files, one a line.
const listFile = ".dscc-files"

// Contents has a function that fills each file of a folder.
type Contents map[string]func(io.Writer) error

// Add adds files that are in memory.
func (c Contents) Add(files map[string][]byte) {
	for name, content := range files {
		c[name] = func(w io.Writer) error {
			_, err := w.Write(content)
			return err
		}
	}
}

func (c Contents) has(name string) bool {
	_, ok := c[name]
	return ok
}

// Own lists the files that [Write] left in a folder.
func Own(dir string) []string {
	text, _ := os.ReadFile(filepath.Join(dir, listFile))
	return slices.DeleteFunc(strings.Fields(string(text)), func(name string) bool {
		info, err := os.Lstat(filepath.Join(dir, name))
		return name != filepath.Base(name) || err != nil || !info.Mode().IsRegular()
	})
}

// Check reports now the bad input that [Write] would report later. It makes the folder's parents.
func Check(dir string, c Contents) error {
	info, err := os.Stat(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		dir = filepath.Clean(dir)
		return cmp.Or(atomicfile.MakeDir(filepath.Dir(dir)), atomicfile.CheckNew(dir))
	case err != nil:
		return badinput.Errorf("cannot write the folder %q: %w; choose another path", dir, errors.Unwrap(err))
	case !info.IsDir():
		return badinput.Errorf("cannot write the folder %q: a file has that name; choose another, or for one file, a name that ends in .safetensors", dir)
	}
	own := Own(dir)
	entries, err := os.ReadDir(dir)
	if err != nil {
		return badinput.Errorf("%w; choose another folder", err)
	}
	for _, entry := range entries {
		if name := entry.Name(); (c.has(name) || slices.Contains(keyFiles, name)) && !slices.Contains(own, name) {
			return badinput.Errorf("%s holds %q, which dscc did not write, so it is left alone; choose another folder, or move that away", dir, name)
		}
	}
	for config, kind := range kinds {
		if slices.Contains(own, config) && !c.has(config) {
			return badinput.Errorf("%s holds %s, which only another would replace, so it is left alone; choose another folder, or delete that one", dir, kind)
		}
	}
	return atomicfile.CheckNew(filepath.Join(dir, listFile))
}

// kinds tells what a folder holds by its config. An adapter is no newer version of a model, nor a model of an adapter.
var kinds = map[string]string{"config.json": "a whole model", "adapter_config.json": "an adapter"}

// keyFiles are those by which a loader knows a folder, and finds its weights.
var keyFiles = []string{"config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json"}

// Write makes a folder whole or not at all. In one that is there, it first writes every file aside, and then swaps
// them for its earlier ones. The key files go first and come last, so a folder that loads is never a mixture of the two.
func Write(dir string, c Contents) error {
	if err := Check(dir, c); err != nil {
		return err
	}
	names := slices.Sorted(maps.Keys(c))
	fill := func(dir string) error {
		for _, name := range names {
			if err := atomicfile.Write(filepath.Join(dir, name), c[name]); err != nil {
				return err
			}
		}
		return writeList(dir, names)
	}
	if _, err := os.Stat(dir); err != nil {
		return atomicfile.WriteDir(dir, fill)
	}
	incoming := filepath.Join(dir, "incoming-"+rand.Text()) // after a crash it has the only copy, so it is not hidden
	if err := atomicfile.WriteDir(incoming, fill); err != nil {
		return err
	}
	if err := swap(dir, incoming, names); err != nil {
		return fmt.Errorf("%w; the rest of the new files are in %s", err, incoming)
	}
	return os.RemoveAll(incoming)
}

func swap(dir, incoming string, names []string) error {
	keysLast := func(a, b string) int { return slices.Index(keyFiles, a) - slices.Index(keyFiles, b) }
	for _, name := range slices.Backward(slices.SortedFunc(slices.Values(Own(dir)), keysLast)) {
		if err := os.Remove(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	if err := writeList(dir, names); err != nil {
		return err
	}
	for _, name := range slices.SortedFunc(slices.Values(names), keysLast) {
		if err := os.Rename(filepath.Join(incoming, name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func writeList(dir string, names []string) error {
	return atomicfile.Write(filepath.Join(dir, listFile), func(w io.Writer) error {
		_, err := fmt.Fprintln(w, strings.Join(names, "\n"))
		return err
	})
}

// WriteNew is [Write], but it replaces nothing. If dir is taken, it writes dir.1, dir.2 or a later one. It returns the name.
func WriteNew(dir string, c Contents) (string, error) {
	dir = filepath.Clean(dir)
	if base := filepath.Base(dir); base == "." || base == ".." {
		dir = atomicfile.Resolve(dir)
	}
	for n, name := 1, dir; ; n, name = n+1, fmt.Sprint(dir, ".", n) {
		if err := os.Mkdir(name, 0o777); errors.Is(err, fs.ErrExist) {
			continue
		} else if err != nil {
			return "", badinput.Errorf("%w; choose another path", err)
		}
		if err := Write(name, c); err != nil {
			_ = os.Remove(name) // unless it has something by now
			return "", err
		}
		return name, nil
	}
}

// Backup copies dscc's files in a folder to one that [WriteNew] chooses, and returns its name. It returns "" if there are none.
func Backup(dir string) (string, error) {
	copies := Contents{}
	for _, name := range Own(dir) {
		copies[name] = func(w io.Writer) error {
			old, err := os.Open(filepath.Join(dir, name))
			if err != nil {
				return err
			}
			defer old.Close()
			_, err = old.WriteTo(w)
			return err
		}
	}
	if len(copies) == 0 {
		return "", nil
	}
	return WriteNew(dir, copies)
}
