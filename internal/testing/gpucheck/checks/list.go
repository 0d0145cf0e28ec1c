package main

import (
	"context"
	"slices"

	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// check is what to compile where there is LLVM, and what to do with it where there is a GPU.
type check struct {
	protocol.Check
	parts []part
	run   func(context.Context) error

	ownOnly bool // a card of a later target leaves it out
}

func ownOnly(c check) check {
	c.ownOnly = true
	return c
}

// Precisions and strategies, as settings.
const (
	bf16    = "bf16.enabled=true "
	fp16    = "fp16.enabled=true fp16.loss_scale=1024 "
	fp8     = "msamp.enabled=true "
	qlora   = "dscc.lora.r=16 dscc.frozen_dtype=nf4 "
	offload = "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=0 " +
		"zero_optimization.offload_optimizer.device=cpu zero_optimization.offload_param.device=cpu "
)

// How far a step's results may be from the CPU's.
const inFloat32, inFP16, inBF16, in8Bits = 1e-4, 5e-3, 3e-2, 2e-1

// checks has the most telling first. A kernel that faults ends its check, so each new kind of kernel also has a check to itself.
func (s *suite) checks() []check {
	gpt2, products := s.gpt2(), s.products()
	first := []check{ownOnly(s.smoke()), s.speed(gpt2), s.peerOf(gpt2), s.speed(products), s.peerOf(products), s.kernels(gpt2.subject)}
	if s.target == "sm_90a" { // if TMA is wrong, these still tell how fast and how right the rest is
		plain := gpt2
		plain.name, plain.withoutTMA, plain.must = "gpt2-without-tma", true, nil
		first = append(first, s.speed(plain), s.kernels(plain.subject))
	}
	return slices.Concat(first, s.layouts(), []check{ownOnly(s.repeats(gpt2.subject)), ownOnly(s.nccl())}, s.steps(),
		[]check{s.decoding(), s.huge(), ownOnly(s.tuning(gpt2.subject))}, s.replays())
}

func (s *suite) steps() []check {
	// A step has the matmuls of each layer in three transpositions. At 2048, they take the largest tiles.
	n := s.size(2048, 32)
	square, ragged := dense(n, n, n, n), dense(s.size(333, 7), s.size(1030, 18), s.size(257, 9), 50)
	gpt := func(dropout float64) model {
		return transformer(nn.GPTConfig{Batch: 2, Context: s.size(384, 16), Vocab: s.size(5003, 37), Width: s.size(256, 64), Heads: s.size(4, 1), Layers: 1, Dropout: dropout})
	}
	step := func(name, about string, m model, loss passes.Loss, settings string, tolerance float64) check {
		return s.step(about, subject{name: name, model: m, loss: loss, settings: settings}, tolerance)
	}
	eightBits := subject{name: "matmul-fp8", model: square, loss: passes.MSE, settings: fp8, must: tmaIn8Bits}
	checks := []check{
		step("attention-bf16", "causal heads of 64", gpt(0), passes.CausalLM, bf16, inBF16),
		step("attention-packed", "several samples in a row", s.llama(nil, positionIDs), passes.CausalLM, bf16, inBF16),
		s.step("dense layers", eightBits, in8Bits),
		s.kernels(eightBits), // which sees errors far below a step's rounding
		step("nf4-lora", "an adapter on a 4-bit base", s.llama(nil), passes.CausalLM, bf16+qlora, inBF16),
		// In 16 bits, a rounding error sends some tokens to other experts than on the CPU, so no whole step is compared.
		s.kernels(subject{name: "experts-bf16", model: s.llama(mixtral), loss: passes.CausalLM, settings: bf16, must: groups}),
		step("convolution", "convolutions, a batch norm and a pool", s.convolutions(), passes.CrossEntropy, fp16, inFP16),
		step("offload", "ZeRO-3 with its state on the host", ragged, passes.MSE, offload, inFloat32),
	}
	if s.tiny { // the rest would only repeat those
		return checks
	}
	wideHead := transformer(nn.GPTConfig{Batch: 12, Context: 1024, Vocab: 50257, Width: 64, Heads: 1, Layers: 1})
	return append(checks,
		step("attention-128", "grouped heads of 128", s.llama(nil), passes.CausalLM, bf16, inBF16),
		step("attention-fp16", "causal heads of 64, with dropout", gpt(0.1), passes.CausalLM, fp16, inFP16),
		ownOnly(step("chunked-loss", "GPT-2's vocabulary, for more rows than a chunk has", wideHead, passes.CausalLM, bf16, inBF16)),
		step("matmul-bf16", "dense layers", square, passes.MSE, bf16, inBF16),
		step("matmul-fp16", "dense layers", square, passes.MSE, fp16, inFP16),
		step("matmul-f32", "dense layers", square, passes.MSE, "", inFloat32),
		step("matmul-ragged", "unaligned rows and ragged tiles", ragged, passes.MSE, bf16, inBF16),
		step("matmul-deep", "a split k", dense(16, 8192, 16, 16), passes.MSE, bf16, inBF16),
		step("experts-f32", "two experts of eight for each token", s.llama(mixtral), passes.CausalLM, "", inFloat32),
		step("rows-and-scatter", "a transformer in float32", gpt(0.1), passes.CausalLM, "", inFloat32))
}

// layouts has each way in which a matmul's operands can lie, as BLAS names them. A block takes several of their tiles.
func (s *suite) layouts() []check {
	m, n, k := s.size(4096, 64), s.size(3072, 64), s.size(1024, 64)
	return []check{
		s.product("layout-nn", ir.BF16, ir.BF16, "nn", 1, m, n, k),
		s.product("layout-nt", ir.BF16, ir.BF16, "nt", 1, m, n, k),
		s.product("layout-tn", ir.BF16, ir.F32, "tn", 1, m, n, k),
		s.product("layout-tt", ir.F16, ir.F32, "tt", 1, m, n, k),
		s.product("layout-edges", ir.BF16, ir.BF16, "nn", s.size(3, 2), s.size(2001, 9), s.size(1096, 24), s.size(520, 40)),
	}
}
