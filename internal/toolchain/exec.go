package toolchain

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// searchPath lists the folders on PATH, then the one that `make tools` fills.
// Relative folders are left out, as in os/exec, so that the working directory cannot supply a program.
func searchPath() []string {
	dirs := filepath.SplitList(os.Getenv("PATH"))
	if self, err := os.Executable(); err == nil {
		dirs = append(dirs, filepath.Join(filepath.Dir(self), ".tools", "bin"))
	}
	return slices.DeleteFunc(dirs, func(dir string) bool { return !filepath.IsAbs(dir) })
}

// search returns the programs with these names on the search path.
func search(names ...string) []string { return searchIn(searchPath(), names...) }

// searchIn returns the programs with these names in dirs, in the order of the names, each once however many links it has.
func searchIn(dirs []string, names ...string) []string {
	var paths []string
	var seen []os.FileInfo
	for _, name := range names {
		for _, dir := range dirs {
			path := filepath.Join(dir, name)
			info, err := os.Stat(path)
			if err != nil || info.IsDir() || info.Mode()&0o111 == 0 {
				continue
			}
			if !slices.ContainsFunc(seen, func(other os.FileInfo) bool { return os.SameFile(info, other) }) {
				paths, seen = append(paths, path), append(seen, info)
			}
		}
	}
	return paths
}

// lookOverride resolves a program that the user named, by its path or by its name on PATH.
func lookOverride(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("cannot run %q: %w", name, errors.Unwrap(err))
	}
	return filepath.Abs(path)
}

// run runs a program to its end. If that fails, the error quotes the start of its complaint.
func run(ctx context.Context, stdin, program string, args ...string) (stdout, stderr []byte, err error) {
	var out, complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &out, &complaint
	cmd.WaitDelay = time.Second // a cancelled wrapper script may leave a child that holds the pipes
	if err := cmd.Run(); err != nil {
		if ctx.Err() != nil {
			return nil, nil, fmt.Errorf("%s: %w", program, ctx.Err())
		}
		return nil, nil, fmt.Errorf("%s: %w%s", program, err, excerpt(complaint.Bytes()))
	}
	return out.Bytes(), complaint.Bytes(), nil
}

// excerpt indents the first lines of a program's output, to follow an error message.
func excerpt(output []byte) string {
	const maxLines, maxWidth = 12, 300
	var b strings.Builder
	n := 0
	for line := range strings.Lines(string(output)) {
		if n++; n > maxLines {
			b.WriteString("\n\t...")
			break
		}
		fmt.Fprintf(&b, "\n\t%.*s", maxWidth, strings.TrimRight(line, "\n"))
	}
	return b.String()
}
