package nccl

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const libraryName = "libnccl.so.2"

// Beside is the path of the NCCL that pip installed for a Python, as it does with PyTorch, or else empty.
func Beside(python string) string {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	// An empty entry of the path is the working directory, whose files are nobody's packages.
	folders, _ := exec.CommandContext(ctx, python, "-c", `import sys; print(*filter(None, sys.path), sep="\n")`).Output()
	for folder := range strings.Lines(string(folders)) {
		path := filepath.Join(strings.TrimSuffix(folder, "\n"), "nvidia", "nccl", "lib", libraryName)
		if _, err := os.Stat(path); err == nil && filepath.IsAbs(path) {
			return path
		}
	}
	return ""
}
