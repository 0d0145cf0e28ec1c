package acceptance

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/dscc-dev/dscc/ir"
)

// rounding is how far two float32 runs may drift in a few steps when they add in different orders:
// as a share of the value, or outright for a value below 1.
const rounding = 2e-5

// wantSame compares bit for bit.
func wantSame[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%.2000s", what, diff)
	}
}

// wantNear compares within rounding.
func wantNear[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	wantWithin(t, what, got, want, rounding)
}

func wantWithin[T any](t *testing.T, what string, got, want T, tolerance float64) {
	t.Helper()
	type numbers struct {
		Type     string
		Elements []float64
	}
	opened := cmp.Transformer("open", func(t ir.Tensor) numbers { return numbers{t.Type.String(), t.Floats()} })
	pointed := cmp.Transformer("follow", func(t *ir.Tensor) ir.Tensor { return *t })
	if diff := cmp.Diff(want, got, pointed, opened, cmpopts.EquateApprox(tolerance, tolerance)); diff != "" {
		t.Errorf("%s (-want +got):\n%.2000s", what, diff)
	}
}

func wantError(t *testing.T, err, kind error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Errorf("the error is %v; want a kind of %q", err, kind)
		return
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("the error %q lacks %q", err, phrase)
		}
	}
}

// errorOf drops a call's result.
func errorOf[T any](_ T, err error) error { return err }
