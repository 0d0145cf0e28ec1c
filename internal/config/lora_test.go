package config

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/passes/strategy"
)

func TestTargetModulesTakesPEFTsForms(t *testing.T) {
	for value, want := range map[string]strategy.LoRA{
		"all-linear":  {},
		"attn.q_proj": {Targets: []string{"attn.q_proj"}},
		`["q","v"]`:   {Targets: []string{"q", "v"}},
		`.*\.(q|v)`:   {Pattern: `.*\.(q|v)`},
	} {
		c, err := Load("", Options{Set: []string{keyLoRARank + "=4", keyLoRATargets + "=" + value}})
		if want.Rank, want.Alpha = 4, 8; err != nil || !cmp.Equal(c.LoRA, want) {
			t.Errorf("%s gives %+v and %v", value, c.LoRA, err)
		}
		checkResolved(t, c)
	}
}

func TestDefaultsGiveWayInSilence(t *testing.T) {
	o := Options{
		Defaults: Defaults{Set: []string{keyClipping + "=1", keyLR + "=0.5", keyBetas + "=[0.1,0.2]"}}, Set: []string{keyLR + "=0.25", keyOptimizer + "=SGD"},
		Note: func(note string) { t.Errorf("there is the note %s", note) },
	}
	if c, err := Load("", o); err != nil || c.Clip != 1 || c.Schedule.MaxLR != 0.25 {
		t.Errorf("got %+v and %v", c, err)
	}
	o.Note = nil
	if c, err := Parse("", []byte(`{"train_batch_size": 1}`), o); err != nil || c.Clip != 0 {
		t.Errorf("with a file, got %+v and %v", c, err)
	}
}
