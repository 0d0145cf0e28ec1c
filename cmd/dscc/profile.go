package main

import (
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/runtime/profile"
)

// profiledKernels is the length of the table that --profile prints.
const profiledKernels = 50

func (t *training) startProfile() {
	if t.profile != "" {
		t.options.Profile = new(profile.Profile)
	}
}

func (t *training) writeProfile() error {
	if t.profile == "" {
		return nil
	}
	if err := atomicfile.Write(t.profile, t.options.Profile.WriteTrace); err != nil {
		return err
	}
	var table strings.Builder
	err := t.options.Profile.WriteTable(&table, profiledKernels)
	for line := range strings.Lines(table.String()) {
		t.display.Print(strings.TrimRight(line, " \n"))
	}
	return err
}
