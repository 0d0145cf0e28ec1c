package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/train"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// inference is one run of a model over a data set.
type inference struct {
	console
	job     *jobFlags
	options train.EvalOptions
	output  string
}

func newInference(command *cobra.Command, c console) *inference {
	n := &inference{console: c, job: addJobFlags(command, c)}
	n.job.Inference = true
	n.options.OnProgress = func(done, samples int) { c.display.Count(done, samples, "samples") }
	flags := command.Flags()
	flags.StringVar(&n.job.data, "data", "", dataUsage)
	n.job.addWeightsFlags(command, "use")
	flags.Var(positive(&n.options.Threads), "threads", "threads for each rank (default: share out the cores)")
	flags.BoolVar(&n.job.NoVerify, "no-verify", false, noVerifyUsage)
	n.job.addDeviceFlag(command)
	flags.Var(oneOf(&n.options.Backend, launch.Local, launch.MPI, launch.NCCL), "backend", "how ranks communicate: local, mpi or nccl (default: by the launcher and the device)")
	return n
}

func (n *inference) run(ctx context.Context, model string, body func(context.Context, *driver.Program, *data.Source) error) error {
	source, err := n.job.openData()
	if err != nil {
		return err
	}
	defer source.Close()
	if n.output != "" && launch.Rank() == 0 {
		if err := checkOutput(n.job.inputsWithWeights(model), "-o", n.output); err != nil {
			return err
		}
	}
	p, err := n.job.load(model, source)
	if err != nil {
		return err
	}
	defer p.Close()
	ctx, release := interruptible(ctx, nil)
	defer release()
	if err = body(ctx, p, source); errors.Is(err, errInterrupted) {
		return errInterrupted
	}
	return err
}

func evalCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "eval MODEL --data FILE",
		Short:   "Compute a model's loss, and its accuracy or perplexity, on a data set",
		Example: "  dscc eval gpt2.onnx --loss causal_lm --data held-out.safetensors --weights final.safetensors",
		Args:    oneModel("data"),
	}
	n := newInference(command, c)
	n.job.LossOnly = true
	asJSON := command.Flags().Bool("json", false, "write the result as JSON")
	command.RunE = func(command *cobra.Command, args []string) error {
		return n.run(command.Context(), args[0], func(ctx context.Context, p *driver.Program, source *data.Source) error {
			result, err := train.Evaluate(ctx, p, source, n.options)
			if c.display.Finish(); result == nil {
				return err
			}
			if *asJSON {
				return json.NewEncoder(c.out).Encode(struct {
					Loss number `json:"loss"`
					jsonMetrics
					Samples int `json:"samples"`
				}{number(result.Loss), metricsAsJSON(result.Metrics), result.Samples})
			}
			_, err = fmt.Fprintln(c.out, describeEvaluation(*result))
			return err
		})
	}
	return command
}

func predictCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "predict MODEL --data FILE -o FILE",
		Short:   "Write a model's outputs for a data set",
		Example: "  dscc predict mlp.onnx --data test.safetensors --weights final.safetensors -o logits.safetensors",
		Args:    oneModel("data", "output"),
	}
	n := newInference(command, c)
	command.Flags().StringVarP(&n.output, "output", "o", "", "the `FILE` to write: safetensors, or a text classifier's labels as .csv or .jsonl")
	command.RunE = func(command *cobra.Command, args []string) error {
		n.job.Loss = passes.NoLoss
		return n.run(command.Context(), args[0], func(ctx context.Context, p *driver.Program, source *data.Source) error {
			what, err := n.predict(ctx, p, source)
			if c.display.Finish(); what == "" {
				return err
			}
			result := fmt.Sprintf("wrote %s to %s", what, n.output)
			if isStdout(n.output) {
				c.say("%s", result)
				return nil
			}
			_, err = fmt.Fprintln(c.out, show.Printable(result))
			return err
		})
	}
	return command
}
