package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

var exportTypes = map[string]ir.DType{"fp32": ir.F32, "bf16": ir.BF16, "fp16": ir.F16}

func exportCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:   "export MODEL [--weights FILE | --adapter DIR] -o PATH",
		Short: "Write a model with trained weights or a merged adapter, ready for inference",
		Example: "  dscc export hf://HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter -o merged\n" +
			"  dscc export gpt2.onnx --weights final.safetensors -o trained.onnx",
		Args: oneModel("output"),
	}
	o := driver.ExportOptions{Warn: func(message string) { c.say("%s", message) }}
	var output, dtype string
	flags := command.Flags()
	flags.StringVar(&o.Weights, "weights", "", "store"+weightsUsage)
	flags.StringVar(&o.Adapter, "adapter", "", "merge the PEFT adapter in `DIR` into the weights")
	flags.StringArrayVar(&o.AllowMismatch, "allow-mismatch", nil, mismatchUsage)
	flags.Var(oneOf(&dtype, "fp32", "bf16", "fp16"), "dtype", "round a Hugging Face model's weights to fp32, bf16 or fp16 (default: round nothing)")
	flags.StringVarP(&output, "output", "o", "", "the `PATH` to write: an ONNX file for an ONNX model, and a folder for a Hugging Face one")

	command.RunE = func(_ *cobra.Command, args []string) error {
		o.DType = exportTypes[dtype]
		if err := parity.Export(output, args[0], o); err != nil {
			return err
		}
		_, err := fmt.Fprintf(c.out, "exported %s\n", show.Printable(output))
		return err
	}
	return command
}
