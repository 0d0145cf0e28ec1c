package main

import (
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/dscc-dev/dscc/internal/config"
)

// completeFlags teaches the shell the values of flags. Cobra knows the rest, and writes the scripts.
func completeFlags(root *cobra.Command) {
	for _, command := range root.Commands() {
		command.Flags().VisitAll(func(flag *pflag.Flag) {
			if complete := completerOf(flag); complete != nil {
				_ = command.RegisterFlagCompletionFunc(flag.Name, complete) // it fails only for a flag that is missing or has one
			}
		})
	}
}

func completerOf(flag *pflag.Flag) cobra.CompletionFunc {
	if named, ok := flag.Value.(choice); ok {
		return cobra.FixedCompletions(named.names, cobra.ShellCompDirectiveNoFileComp)
	}
	switch placeholder, _ := pflag.UnquoteUsage(flag); {
	case flag.Name == "set":
		return completeKey
	case flag.Name == "target":
		return cobra.FixedCompletions(strings.Fields("cpu sse4 avx2 avx512 avx512bf16 neon sm_80 sm_89 sm_90a"), cobra.ShellCompDirectiveNoFileComp)
	case placeholder == "DIR":
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
	case placeholder != "FILE" && placeholder != "":
		return cobra.NoFileCompletions
	}
	return nil
}

func completeKey(_ *cobra.Command, _ []string, typed string) (keys []cobra.Completion, _ cobra.ShellCompDirective) {
	for _, key := range config.Keys() {
		if strings.HasPrefix(key, typed) {
			keys = append(keys, key+"=")
		}
	}
	return keys, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
}
