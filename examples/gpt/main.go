// Command gpt trains a small byte-level GPT on two ranks, on Newton's Opticks, which ships with Go.
// It takes about half a minute on two cores. Arguments are more config keys, as in bf16.enabled=true.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"time"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
	"github.com/dscc-dev/dscc/runtime/progress"
)

const (
	timeLimit = 45 * time.Second // a slower machine stops early
	output    = "out/gpt.safetensors"
)

var shape = nn.GPTConfig{Batch: 8, Context: 64, Vocab: 256, Width: 96, Heads: 3, Layers: 3}

// config is what a DeepSpeed config file would hold.
var config = []string{
	"optimizer.type=AdamW",
	"optimizer.params.betas=[0.9, 0.95]",
	"optimizer.params.weight_decay=0.1",
	"scheduler.type=WarmupLR",
	"scheduler.params.warmup_max_lr=3e-3",
	"scheduler.params.warmup_num_steps=50",
	"scheduler.params.warmup_type=linear",
	"gradient_clipping=1.0",
}

func main() {
	steps := flag.Int("steps", 900, "optimizer steps")
	flag.Parse()
	display := progress.New(os.Stderr)
	if err := train(display, *steps, append(config, flag.Args()...)); err != nil {
		display.Print("gpt: " + err.Error())
		os.Exit(1)
	}
}

func train(display *progress.Display, steps int, config []string) error {
	defer display.Finish()
	if err := os.MkdirAll(filepath.Dir(output), 0o777); err != nil {
		return err
	}
	text, err := openOpticks()
	if err != nil {
		return err
	}
	defer text.Close()

	model, err := nn.GPT(shape)
	if err != nil {
		return err
	}
	program, err := dscc.Compile(model, dscc.Job{Ranks: 2, Loss: passes.CausalLM, Set: config, Warn: display.Print})
	if err != nil {
		return err
	}
	defer program.Close()
	display.Print("Training a GPT on two ranks to predict the next byte of Newton's Opticks.\nA blind guess has a loss of 5.55.")

	// Ctrl-C and the time limit both end training at the end of a step, so the weights are still saved.
	wanted, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	summary, err := program.Train(context.Background(), text, dscc.TrainOptions{
		Steps: steps,
		Stop:  wanted.Done(),
		OnStart: func(steps int) error {
			display.Start(steps, "tokens")
			time.AfterFunc(timeLimit, stop)
			return nil
		},
		OnStep: func(s dscc.Step) error {
			display.Step(s.Step, s.Loss, s.Samples*shape.Context, s.Duration)
			return nil
		},
	})
	if err != nil {
		return err
	}
	if err := summary.Weights.Save(output); err != nil {
		return err
	}
	display.Print(fmt.Sprintf("The weights after %d steps are in %s.", summary.Steps, output))
	return nil
}

func openOpticks() (*data.Source, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return nil, fmt.Errorf("asking Go where its copy of Opticks is: %w", err)
	}
	return data.Open(filepath.Join(strings.TrimSpace(string(root)), "src", "testdata", "Isaac.Newton-Opticks.txt"))
}
