package checkpoint

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// PathOf is where a folder has the checkpoint of a step.
func PathOf(dir string, step int) string { return filepath.Join(dir, nameOf(step)) }

// BestIn is the path of the link to a folder's best checkpoint.
func BestIn(dir string) string { return filepath.Join(dir, "best") }

// LinkBest points [BestIn] at the checkpoint of a step. It leaves alone anything of a user's that has that name.
func LinkBest(dir string, step int) error {
	link := BestIn(dir)
	switch target, err := os.Readlink(link); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return err
	case target == nameOf(step):
		return nil
	case target != nameOf(StepOf(target)):
		return fs.ErrExist
	}
	draft := filepath.Join(dir, ".best")
	_ = os.Remove(draft) // a crash may have left one
	if err := os.Symlink(nameOf(step), draft); err != nil {
		return err
	}
	return os.Rename(draft, link)
}
