package driver

import (
	"bytes"
	"context"
	"errors"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func TestTuningIsRememberedAndChangesNoBit(t *testing.T) {
	const size = 210 // which is just enough to be tuned
	t.Setenv("DSCC_CACHE", t.TempDir())
	job := Job{Warn: func(message string) { t.Error(message) }} // such as that a candidate gave other bits
	plain, first, second := compileRegression(t, job, size), compileRegression(t, job, size), compileRegression(t, job, size)
	stopped, stop := context.WithCancel(t.Context()) // under which nothing can be timed
	stop()
	if _, err := first.Tune(stopped, nil); !errors.Is(err, context.Canceled) {
		t.Fatalf("with an empty cache and a context that is done, tuning gave %v", err)
	}
	kernels := 0
	_, err := first.Tune(t.Context(), func(_, total int) { kernels = total })
	check(t, err)
	_, err = second.Tune(stopped, nil)
	if check(t, err); kernels == 0 || !reflect.DeepEqual(first.layout.Kernels, second.layout.Kernels) {
		t.Errorf("%d kernels were tuned, to %+v and then to %+v", kernels, first.layout.Kernels, second.layout.Kernels)
	}
	if !bytes.Equal(trainedBytes(t, first), trainedBytes(t, plain)) {
		t.Error("tuning changed the weights")
	}
}

func TestWhatCannotBeTuned(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "mlp")
	check(t, loadMLP(t, Job{}).WriteFolder(t.Context(), dir, func() error { return nil }))
	foreign := loadMLP(t, Job{})
	foreign.layout.Target.Features = []string{"warp-drive"}
	for phrase, p := range map[string]*Program{
		"built without CUDA":   loadMLP(t, Job{Target: "sm_80"}),
		"which this CPU lacks": foreign,
		"has its machine code": load(t, dir, Job{}),
	} {
		if _, err := p.Tune(t.Context(), nil); !errors.Is(err, ErrBadInput) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v; want bad input that says %q", err, phrase)
		}
	}
}
