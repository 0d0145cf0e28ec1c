package main

import (
	"cmp"
	"fmt"
	goruntime "runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/ir"
)

// release is set by make dist. Other builds have the version that Go takes from git.
var release string

func version() string {
	name := release
	if info, ok := debug.ReadBuildInfo(); ok {
		name = cmp.Or(name, info.Main.Version)
	}
	return fmt.Sprintf("%s %s/%s, built by %s\nIt reads compiled folders up to format %d, and IR text up to version %d.",
		cmp.Or(name, "(devel)"), goruntime.GOOS, goruntime.GOARCH, goruntime.Version(), folder.Version, ir.TextVersion)
}

func versionCommand(c console) *cobra.Command {
	return &cobra.Command{
		Use:               "version",
		Short:             "Show the version of dscc, and of the formats that it reads",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(*cobra.Command, []string) error {
			_, err := fmt.Fprintln(c.out, "dscc version", version())
			return err
		},
	}
}
