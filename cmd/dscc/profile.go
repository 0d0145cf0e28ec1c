package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/profile"
)

// profiledKernels is the length of the table that --profile prints.
const profiledKernels = 50

// nameOwnProfile gives a launched process other than the first a trace beside the first's, if that is an ordinary file.
func (t *training) nameOwnProfile() {
	if info, err := os.Stat(t.profile); t.profile == "" || err == nil && !info.Mode().IsRegular() || isStdout(t.profile) {
		t.profile = ""
	} else {
		t.profile += fmt.Sprint(".rank", launch.Rank())
	}
}

func (t *training) startProfile() {
	if t.profile != "" {
		t.options.Profile = new(profile.Profile)
	}
}

func (t *training) writeProfile() error {
	if t.profile == "" {
		return nil
	}
	if err := atomicfile.Write(t.profile, t.options.Profile.WriteTrace); err != nil || launch.Rank() != 0 {
		return err
	}
	var table strings.Builder
	err := t.options.Profile.WriteTable(&table, profiledKernels)
	for line := range strings.Lines(table.String()) {
		t.display.Print(strings.TrimRight(line, " \n"))
	}
	return err
}
