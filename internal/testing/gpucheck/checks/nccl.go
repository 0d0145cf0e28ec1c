package main

import (
	"context"
	"fmt"
	"os"

	"github.com/dscc-dev/dscc/collective/nccl"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
)

func (s *suite) nccl() check {
	return check{
		Check: protocol.Check{Name: "nccl", About: "each collective in a communicator of one rank, by itself and in a graph"},
		run: func(ctx context.Context) error {
			if err := s.findNCCL(); err != nil {
				return fmt.Errorf("%w: %w", errSkip, err)
			}
			return protocol.Share.InTurn(func() error {
				protocol.Loading.Send("NCCL")
				summary, err := cuda.CheckNCCL(ctx, s.cards[0])
				if err == nil {
					protocol.Figures.Send("%s", summary)
				}
				return err
			})
		},
	}
}

// findNCCL takes the library that PyTorch brings, unless the user names another.
func (s *suite) findNCCL() error {
	const variable = "DSCC_NCCL"
	if os.Getenv(variable) == "" && s.python != "" {
		if err := os.Setenv(variable, nccl.Beside(s.python)); err != nil {
			return err
		}
	}
	_, err := cuda.NCCLVersion()
	return err
}
