// Command loop trains a small GPT on two ranks with a loop of its own, and then has it write some text.
// The ranks accumulate inside NoSync, so they communicate once a step. The text is Newton's Opticks,
// which ships with Go, or else the file that is named.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

const (
	microBatches = 2 // on each rank, in each step
	peakRate     = 3e-3
	temperature  = 0.6
)

var shape = nn.GPTConfig{Batch: 8, Context: 32, Vocab: 256, Width: 64, Heads: 4, Layers: 2}

func main() {
	steps := flag.Int("steps", 1000, "optimizer steps")
	prompt := flag.String("prompt", "The Rays of Light ", "the text to go on from")
	flag.Parse()
	log.SetFlags(0)
	if err := run(flag.Arg(0), *steps, *prompt); err != nil {
		log.Fatal("loop: ", err)
	}
}

func run(path string, steps int, prompt string) error {
	if prompt == "" {
		return errors.New("give a prompt")
	}
	text, err := openText(path)
	if err != nil {
		return err
	}
	defer text.Close()
	model, err := nn.GPT(shape)
	if err != nil {
		return err
	}
	program, err := dscc.Compile(model, dscc.Job{Ranks: 2, Loss: passes.CausalLM, Set: []string{
		fmt.Sprint("gradient_accumulation_steps=", microBatches), "gradient_clipping=1", "optimizer.params.betas=[0.9, 0.95]",
	}})
	if err != nil {
		return err
	}
	defer program.Close()

	// Each rank runs this function, and all make the same calls.
	return program.Run(context.Background(), dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
		if err := train(ctx, engine, text, steps); err != nil {
			return err
		}
		written, err := sample(ctx, engine, []byte(prompt), 300)
		if err == nil && engine.Rank() == 0 {
			fmt.Println(strings.ToValidUTF8(string(written), "?"))
		}
		return err
	})
}

func train(ctx context.Context, engine *runtime.Engine, text *data.Source, steps int) error {
	// The loader is a batch. Each Forward takes this rank's next micro-batch from it, epoch after epoch.
	loader, err := text.Loader(engine, data.Order{Shuffle: true})
	if err != nil {
		return err
	}
	accumulate := func() error {
		for range microBatches {
			if _, err := engine.Forward(ctx, loader); err != nil {
				return err
			}
			if err := engine.Backward(ctx); err != nil {
				return err
			}
		}
		return nil
	}
	for step := range steps {
		done := float64(step+1) / float64(steps+1)
		if err := engine.SetLR(peakRate * min(20*done, 1-done)); err != nil {
			return err
		}
		if err := engine.NoSync(accumulate); err != nil {
			return err
		}
		if err := engine.AllReduceGradients(ctx); err != nil {
			return err
		}
		result, err := engine.Step(ctx)
		if err != nil {
			return err
		}
		if engine.Rank() == 0 && (step == 0 || result.Step%100 == 0 || result.Step == steps) {
			log.Printf("step %4d  loss %.3f", result.Step, result.Loss)
		}
	}
	return nil
}

// sample adds n bytes to text, each drawn from what the model expects after those before it.
func sample(ctx context.Context, engine *runtime.Engine, text []byte, n int) ([]byte, error) {
	engine.Eval()
	random := rand.New(rand.NewPCG(2, 0))
	for range n {
		recent := text[max(len(text)-shape.Context+1, 0):] // training never scores the last position
		if _, err := engine.Forward(ctx, batchOf(recent)); err != nil {
			return nil, err
		}
		logits, err := engine.Output("logits")
		if err != nil {
			return nil, err
		}
		// With Gumbel noise added, the largest logit is a draw from their softmax.
		next, best := 0, math.Inf(-1)
		for token := range shape.Vocab {
			if score := logits.Float((len(recent)-1)*shape.Vocab+token)/temperature - math.Log(random.ExpFloat64()); score > best {
				next, best = token, score
			}
		}
		text = append(text, byte(next))
	}
	return text, nil
}

// batchOf pads a short row with zeros, which no earlier position sees. The engine pads a short batch itself.
func batchOf(row []byte) runtime.Tensors {
	tokens := ir.NewTensor(ir.TypeOf(ir.I64, 1, shape.Context))
	for i, token := range row {
		tokens.SetInt(i, int64(token))
	}
	return runtime.Tensors{"input_ids": tokens}
}

func openText(path string) (*data.Source, error) {
	if path == "" {
		root, err := exec.Command("go", "env", "GOROOT").Output()
		if err != nil {
			return nil, fmt.Errorf("asking Go where its copy of Opticks is: %w", err)
		}
		path = filepath.Join(strings.TrimSpace(string(root)), "src", "testdata", "Isaac.Newton-Opticks.txt")
	}
	return data.OpenWith(path, data.Options{Format: data.Text})
}
