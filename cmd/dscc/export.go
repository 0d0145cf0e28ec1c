package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/show"
)

func exportCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "export MODEL --weights FILE -o FILE",
		Short:   "Write an ONNX model with trained weights, ready for inference",
		Example: "  dscc export gpt2.onnx --weights final.safetensors -o trained.onnx",
		Args:    oneModel("weights", "output"),
	}
	var weights, output string
	command.Flags().StringVar(&weights, "weights", "", "store"+weightsUsage)
	mismatches := command.Flags().StringArray("allow-mismatch", nil, mismatchUsage)
	command.Flags().StringVarP(&output, "output", "o", "", "the ONNX `FILE` to write")

	command.RunE = func(_ *cobra.Command, args []string) error {
		if err := parity.ExportONNX(output, args[0], weights, func(message string) { c.say("%s", message) }, *mismatches...); err != nil {
			return err
		}
		_, err := fmt.Fprintf(c.out, "exported %s\n", show.Printable(output))
		return err
	}
	return command
}
