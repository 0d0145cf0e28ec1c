package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/hub"
	"github.com/dscc-dev/dscc/internal/show"
)

// download replaces a MODEL or an --adapter that is on the hub with its folder in the cache. It fetches only what the command reads.
func (c console) download(command *cobra.Command, args []string) (err error) {
	o := hub.Options{Warn: func(message string) { c.say("%s", message) }, Progress: c.downloadProgress()}
	defer c.display.Finish()
	if adapter := command.Flag("adapter"); adapter != nil && hub.IsRef(adapter.Value.String()) {
		dir, err := hub.Fetch(command.Context(), adapter.Value.String(), o)
		if err != nil {
			return err
		} else if err := adapter.Value.Set(dir); err != nil {
			return err
		}
	}
	if len(args) == 1 && hub.IsRef(args[0]) {
		o.NoWeights = command.Name() == "plan" || command.Name() == "tokenize"
		o.ConfigOnly = command.Name() == "plan" && !command.Flag("data").Changed
		args[0], err = hub.Fetch(command.Context(), args[0], o)
	}
	return err
}

// downloadProgress names each large file as it begins, and counts its mebibytes.
func (c console) downloadProgress() func(file string, done, total int64) {
	const large = 16 << 20
	current := ""
	return func(file string, done, total int64) {
		if total < large {
			return
		} else if file != current {
			current = file
			c.say("downloading %s, which is %s", file, show.Bytes(int(total)))
		}
		c.display.Count(int(done>>20), int(total>>20), fmt.Sprint("MiB of ", show.Printable(file)))
	}
}
