package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestBatchSizeTakesEffect(t *testing.T) {
	const fixed = `{"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}`
	const auto = `{"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}`
	for _, c := range []struct {
		file string
		o    Options
		want string // the micro-batch and the accumulation on two ranks, or the end of the error
	}{
		{fixed, Options{BatchSize: 64}, "4×8"},
		{fixed, Options{BatchSize: 12}, "3×2"},
		{fixed, Options{BatchSize: 2}, "1×1"},
		{fixed, Options{BatchSize: 7}, "make it 6 or 8"},
		{fixed, Options{BatchSize: 64, Set: []string{"gradient_accumulation_steps=2"}}, "16×2"},
		{fixed, Options{BatchSize: 12, Set: []string{"train_micro_batch_size_per_gpu=4"}}, "make it 8 or 16"},
		{fixed, Options{BatchSize: 12, DefaultMicroBatch: 4}, "make it 8 or 16"},
		{fixed, Options{Set: []string{"train_batch_size=64"}}, "leave one out to have it derived"},
		{`{"train_batch_size": 16}`, Options{BatchSize: 64}, "32×1"},
		{`{"train_batch_size": 16}`, Options{BatchSize: 64, DefaultMicroBatch: 8}, "8×4"},
		{`{"gradient_accumulation_steps": 4}`, Options{BatchSize: 64}, "8×4"},
		{`{"gradient_accumulation_steps": 4}`, Options{BatchSize: 4}, "1×2"},
		{auto, Options{BatchSize: 64}, "32×1"},
		{auto, Options{BatchSize: 64, DefaultMicroBatch: 8}, "8×4"},
	} {
		c.o.Ranks = 2
		config, err := Parse("", []byte(c.file), c.o)
		got := fmt.Sprintf("%d×%d", config.MicroBatch, config.Accumulation)
		if err != nil && !strings.HasSuffix(err.Error(), c.want) || err == nil && got != c.want {
			t.Errorf("%s with %+v gives %s and %v; want %s", c.file, c.o, got, err, c.want)
		}
	}
}

func TestLRTakesEffect(t *testing.T) {
	for _, c := range []struct {
		scheduler string
		low, high float64
	}{
		{`"WarmupLR", "params": {"warmup_min_lr": 1, "warmup_max_lr": 4}`, 0.125, 0.5},
		{`"WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": 2000}`, 0, 0.5},
		{`"OneCycle", "params": {"cycle_min_lr": 1, "cycle_max_lr": 2}`, 0.25, 0.5},
		{`"CyclicLR", "params": {"base_lr": 1, "max_lr": 2}`, 0.25, 0.5},
		{`"OneCycleLR", "params": {"max_lr": 2, "total_steps": 10}`, 0, 0.5},
		{`"LRRangeTest", "params": {}`, 0.5, 0},
		{`"StepLR", "params": {"step_size": 2}`, 0, 0.5},
	} {
		file := `{"train_batch_size": 8, "optimizer": {"type": "AdamW", "params": {"lr": 3}}, "scheduler": {"type": ` + c.scheduler + `}}`
		config, err := Parse("", []byte(file), Options{LR: 0.5, Note: func(note string) {
			if strings.Contains(note, "no effect") {
				t.Errorf("%s: %s", c.scheduler, note)
			}
		}})
		if s := config.Schedule; err != nil || s.MinLR != c.low || s.MaxLR != c.high {
			t.Errorf("%s goes from %v to %v, with %v; want %v to %v", c.scheduler, s.MinLR, s.MaxLR, err, c.low, c.high)
		}
	}
}
