package launched

import (
	"context"
	"flag"
	"fmt"
	"os"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

var embedded = flag.Bool("embedded", false, "be a program that embeds dscc, and not the tests")

// embeddingProgram trains twice in one session, and then tries again outside it.
func embeddingProgram() (status int) {
	source := must(data.Open("testdata/data/digits.safetensors"))
	p := must(dscc.Load("testdata/models/mlp.onnx", dscc.Job{Loss: passes.CrossEntropy, InputShapes: source.Shapes()}))
	train := func() error {
		_, err := p.Train(context.Background(), source, dscc.TrainOptions{Steps: 1, OnStep: func(s dscc.Step) error {
			_, err := fmt.Println("a step on", p.Settings().Ranks, "ranks")
			return err
		}})
		return err
	}
	err := dscc.Session(func() error {
		if err := train(); err != nil {
			return err
		}
		return train()
	}, func(err error) { fmt.Fprintln(os.Stderr, err) })
	if err != nil {
		return 1
	}
	if err := train(); dscc.Rank() == 0 {
		fmt.Println(err)
	}
	return 0
}

func TestFromGo(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		r := succeed(t, mpirun, "-n", "3", must(os.Executable()), "-embedded")
		wantOnce(t, r.stdout, `^a step on 3 ranks\na step on 3 ranks\n.*inside one dscc.Session\n$`)
	})
}
