package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/show"
)

const noVerifyUsage = "do not first compare the model with the record that PyTorch left beside it"

func verifyCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "verify MODEL --against FILE",
		Short:   "Compare a model's loss and gradients with those that PyTorch recorded",
		Example: "  dscc verify model.onnx --against model.onnx.record",
		Args:    oneModel("against"),
	}
	var record string
	o, flags := parity.Options{Warn: func(message string) { c.say("%s", message) }}, command.Flags()
	flags.SortFlags = false
	flags.StringVar(&record, "against", "", "the record `FILE` that python/dscc_export.py wrote")
	flags.StringArrayVar(&o.Freeze, "freeze", nil, "as for train: the parameters that match `GLOB` have no gradient; repeatable")
	flags.StringArrayVar(&o.Trainable, "trainable", nil, "as for train: the tensors that match `GLOB` have one; repeatable")
	flags.Var(positive(&o.Threads), "threads", "threads to compute with (default: one for each core)")

	command.RunE = func(command *cobra.Command, args []string) error {
		ctx, release := interruptible(command.Context(), nil)
		defer release()
		result, err := parity.Verify(ctx, args[0], record, o)
		if err == nil {
			_, err = fmt.Fprintln(c.out, show.Printable(args[0]), result)
		}
		return err
	}
	return command
}
