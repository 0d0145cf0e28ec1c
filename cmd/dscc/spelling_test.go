package main

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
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
