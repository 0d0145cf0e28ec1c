package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/ir"
)

func compileCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "compile MODEL -o DIR",
		Short:   "Compile a training step to a folder that runs without LLVM",
		Example: "  dscc compile gpt2.onnx --config ds.json --ranks 2 --loss causal_lm --data tokens.safetensors -o gpt2.dscc",
		Args:    oneModel("output"),
	}
	var output string
	var dump passDump
	job := addJobFlags(command, c)
	job.addOfflineFlags(command)
	job.addWeightsFlags(command, "store")
	command.Flags().BoolVar(&job.NoVerify, "no-verify", false, noVerifyUsage)
	command.Flags().StringVar(&dump.dir, "dump-passes", "", "write the IR after each pass to `DIR`")
	command.Flags().BoolVar(&job.LossOnly, "loss-only", false, "keep no logits over 1,024 classes or more, as train does; the folder takes less memory, and cannot predict")
	tunes := command.Flags().Bool("tune", false, "time other schedules for the large kernels on this machine, and keep the fastest; no result changes")
	command.Flags().StringVarP(&output, "output", "o", "", "the `DIR` to write")

	command.RunE = func(command *cobra.Command, args []string) error {
		if err := cmp.Or(folder.Check(output), job.takeShapes()); err != nil {
			return err
		}
		dump.files = job.inputsWithWeights(args[0])
		if err := dump.files.Write("-o", output); err != nil {
			return err
		}
		if dump.dir != "" {
			if err := dump.open(output); err != nil {
				return err
			}
			job.AfterPass = dump.write
		}
		p, err := job.loadOffline(args[0])
		if err != nil {
			return err
		}
		if dump.err != nil {
			return dump.err
		}
		if dump.dir != "" && dump.passes == 0 {
			c.say("%s is compiled already, so there are no passes to dump", args[0])
		}
		ctx, release := interruptible(command.Context(), nil)
		defer release()
		if *tunes {
			changed, err := p.Tune(ctx, func(done, total int) { c.display.Count(done, total, "kernels tuned") })
			if c.display.Finish(); err != nil {
				return err
			}
			c.say("tuning found a faster schedule for %s", count(changed, "kernel", "kernels"))
		}
		if err := parity.Save(ctx, p, output); err != nil {
			return err
		}
		_, err = fmt.Fprintf(c.out, "compiled for %v: %s\n", p.Target(), show.Printable(output))
		return err
	}
	return command
}

// passDump writes the IR after each pass to a numbered file.
type passDump struct {
	dir    string
	files  *overlap.Files // which it must not replace
	passes int
	err    error
}

func (d *passDump) open(output string) error {
	dir, _ := filepath.Abs(d.dir)
	if outer, _ := filepath.Abs(output); strings.HasPrefix(dir+string(filepath.Separator), outer+string(filepath.Separator)) {
		return badinput.Errorf("--dump-passes %s is inside the output folder, which is replaced whole; choose a folder outside it", d.dir)
	}
	if err := os.MkdirAll(d.dir, 0o777); err != nil {
		return badinput.Errorf("--dump-passes: %w", err)
	}
	return nil
}

func (d *passDump) write(pass string, m *ir.Module) {
	if d.passes++; d.err != nil {
		return
	}
	name := fmt.Sprintf("%02d-%s.ir", d.passes, strings.ReplaceAll(pass, " ", "-"))
	path := filepath.Join(d.dir, name)
	if d.err = d.files.Write("--dump-passes", path); d.err != nil {
		return
	}
	d.err = atomicfile.Write(path, func(w io.Writer) error {
		_, err := io.WriteString(w, m.Outline())
		return err
	})
}
