package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/store/manifest"
)

// This file looks after the folder that holds a run's checkpoints.

const (
	stepPrefix       = "step-"
	unfinishedPrefix = ".unfinished-"
)

var (
	unfinishedName = regexp.MustCompile(`^\.unfinished-[A-Z2-7]{26}$`)
	partName       = regexp.MustCompile(`^part-\d{5,}\.safetensors$`)
)

func nameOf(step int) string { return fmt.Sprintf("%s%08d", stepPrefix, step) }

// StepOf is the step that a checkpoint's path names, or -1 if it is no such path.
func StepOf(path string) int {
	name := filepath.Base(path)
	if step, err := strconv.Atoi(strings.TrimPrefix(name, stepPrefix)); err == nil && step >= 0 && nameOf(step) == name {
		return step
	}
	return -1
}

// Is reports whether a folder is a checkpoint, sound or not.
func Is(path string) bool {
	own, _ := Files(path)
	return len(own) > 0 && StepOf(path) >= 0 || slices.ContainsFunc(own, func(file string) bool { return filepath.Base(file) != manifest.File })
}

// List returns the paths of the checkpoints in dir, newest first. A folder that does not exist has none.
func List(dir string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, badinput.Errorf("%w; name a folder for the checkpoints", err)
	}
	for _, entry := range entries {
		if entry.Name() == partFile(0) {
			return nil, badinput.Errorf("%s is itself a checkpoint; name the folder that holds it", dir)
		} else if StepOf(entry.Name()) >= 0 {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	slices.SortFunc(paths, func(a, b string) int { return cmp.Compare(StepOf(b), StepOf(a)) })
	return paths, nil
}

// Files returns the paths of a checkpoint's own files, and whether deleting it would lose nothing else.
func Files(path string) (own []string, alone bool) {
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		if name := entry.Name(); !entry.IsDir() && (name == manifest.File || partName.MatchString(name)) {
			own = append(own, filepath.Join(path, name))
		}
	}
	_, notLink := os.Readlink(path)
	return own, err == nil && notLink != nil && len(own) == len(entries)
}

// Prune deletes the checkpoints before the one at path, but for enough to leave keep, and but for those of the steps spared.
// One whose manifest is lost or damaged neither counts nor goes, and nor does one that holds a user's files.
// Each loses its name first, so that none is ever seen half deleted.
func Prune(path string, keep int, spared ...int) {
	dir := filepath.Dir(path)
	paths, _ := List(dir)
	for _, older := range paths {
		if _, alone := Files(older); !alone || StepOf(older) >= StepOf(path) {
			continue
		}
		if _, err := Open(older); err != nil {
			continue
		}
		if keep--; keep < 1 && (StepOf(older) == 0 || !slices.Contains(spared, StepOf(older))) {
			if gone := unfinishedIn(dir); os.Rename(older, gone) == nil {
				Draft(gone).Discard()
			}
		}
	}
}

// SetAside renames a damaged checkpoint, so that it is neither tried again nor kept in place of a good one.
func SetAside(path string) (aside string, err error) { return setAside(path, ".damaged") }

// Abandon renames the checkpoints in dir whose steps belong to a run that was given up, so that none is resumed from.
// The newest goes first: whenever it stops, the folder is as that run once had it.
func Abandon(dir string, abandoned func(step int) bool) error {
	paths, err := List(dir)
	for _, path := range paths {
		if err == nil && abandoned(StepOf(path)) {
			_, err = setAside(path, ".abandoned")
		}
	}
	return err
}

func setAside(path, suffix string) (aside string, err error) {
	aside = path + suffix
	for n := 2; ; n++ {
		if _, err := os.Lstat(aside); err != nil {
			return aside, os.Rename(path, aside)
		}
		aside = fmt.Sprint(path, suffix, ".", n)
	}
}

// Claim makes dir if need be, checks that it can be written, and keeps other runs out until release is
// called or the process ends. Where the file system has no locks, it cannot do the last.
func Claim(dir string) (release func(), err error) {
	if err := atomicfile.MakeDir(dir); err != nil {
		return nil, err
	}
	if err := unix.Access(dir, unix.W_OK); err != nil {
		return nil, badinput.Errorf("cannot write checkpoints to %s: %w; choose another folder", dir, err)
	}
	folder, err := os.Open(dir)
	if err != nil {
		return nil, badinput.Errorf("%w; choose another folder for the checkpoints", err)
	}
	if errors.Is(unix.Flock(int(folder.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return nil, errors.Join(badinput.Errorf("another run is writing checkpoints to %s; wait for it, or choose another folder", dir), folder.Close())
	}
	discardDrafts(dir)
	return func() {
		_ = unix.Flock(int(folder.Fd()), unix.LOCK_UN) // a child that is about to exec may share the descriptor
		_ = folder.Close()
	}, nil
}
