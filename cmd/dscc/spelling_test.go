package main

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/runtime/progress"
)

// allFlags is the set of every command's flags, as they are typed.
func allFlags() map[string]bool {
	c, flags := console{io.Discard, progress.New(io.Discard)}, map[string]bool{}
	for _, command := range commands(c, c) {
		command.Flags().VisitAll(func(f *pflag.Flag) {
			if flags["--"+f.Name] = true; f.Shorthand != "" {
				flags["-"+f.Shorthand] = true
			}
		})
	}
	return flags
}

func TestEveryOptionIsSpeltAsARealFlag(t *testing.T) {
	paths, err := filepath.Glob("../../internal/option/*.go")
	check(t, err)
	flags, names := allFlags(), 0
	for _, path := range paths {
		text, err := os.ReadFile(path)
		check(t, err)
		for _, match := range regexp.MustCompile(`Name = "(.*?)"`).FindAllSubmatch(text, -1) {
			if names++; !flags[option.Name(match[1]).String()] {
				t.Errorf("%s is spelt %q, which is no flag of any command", match[1], option.Name(match[1]))
			}
		}
	}
	if names != len(flagOf) {
		t.Errorf("there are %d options, and %d spellings", names, len(flagOf))
	}
}

// A library names an option through package option, so that a Go program's errors name no flag that it lacks.
func TestNoLibraryNamesAFlag(t *testing.T) {
	const root = "../../"
	notLibraries := []string{"cmd", "examples", "scripts", "internal/testing"}
	flags, word, files := allFlags(), regexp.MustCompile(`[\w-]+`), 0
	check(t, fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (slices.Contains(notLibraries, path) || path != "." && entry.Name()[0] == '.'):
			return fs.SkipDir
		case !slices.Contains([]string{".go", ".js", ".html"}, filepath.Ext(path)) || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		text, err := os.ReadFile(root + path)
		files++
		for i, line := range strings.Split(string(text), "\n") {
			for _, w := range word.FindAllString(line, -1) {
				if ofLLVM := w == "-o" && strings.HasPrefix(path, "internal/toolchain/"); flags[w] && !ofLLVM {
					t.Errorf("%s:%d names %s", path, i+1, w)
				}
			}
		}
		return err
	}))
	if files == 0 {
		t.Error("found no library")
	}
}
