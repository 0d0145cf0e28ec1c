package main

import (
	"testing"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/plan"
)

func TestClusterFlagsReadUnits(t *testing.T) {
	for arg, want := range map[string]plan.Cluster{
		"--flops=1.5e14": {FLOPS: 150e12}, "--flops=150T": {FLOPS: 150e12}, "--flops=150 TFLOP/s": {FLOPS: 150e12},
		"--bandwidth=25GB/s": {Bandwidth: 25e9}, "--bandwidth=200Gb/s": {Bandwidth: 25e9}, "--bandwidth=200Gbps": {Bandwidth: 25e9},
		"--bandwidth=25G": {Bandwidth: 25e9}, "--latency=2ms": {Latency: 2e-3},
		"--flops=0": {}, "--flops=fast": {}, "--flops=1e999": {}, "--flops=3GB": {}, "--bandwidth=-1G": {}, "--bandwidth=": {}, "--latency=5": {},
	} {
		command := new(cobra.Command)
		got := addClusterFlags(command)
		if err := command.ParseFlags([]string{arg}); (err != nil) != (want == plan.Cluster{}) || err == nil && *got != want {
			t.Errorf("%s gives %+v and %v, want %+v", arg, *got, err, want)
		}
	}
}
