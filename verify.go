package dscc

import (
	"context"

	"github.com/dscc-dev/dscc/internal/parity"
)

// VerifyOptions has the Freeze, Trainable and Warn of [Job], and the Threads of [RunOptions].
// A model from python/dscc_export.py needs none. See [parity.Options].
type VerifyOptions = parity.Options

// Verification describes a step that agrees with PyTorch's: its Loss, the number of Gradients, their Error and the
// error that is Allowed. [parity.Verification] documents the fields.
type Verification = parity.Verification

// Verify compares an ONNX model with a record that python/dscc_export.py wrote: its loss, gradients and buffers after
// one batch. It runs in float32 on this machine's CPU, and alone, even under a launcher. A difference is an [ErrDiffers].
//
// Unless Job.NoVerify is set, [Program.Train] and [Program.Save] make this comparison first, and [Program.Evaluate] and
// [Program.Predict] compare the model in evaluation mode. [Program.Run] compares nothing.
func Verify(ctx context.Context, model, record string, o VerifyOptions) (*Verification, error) {
	return parity.Verify(ctx, model, record, o)
}
