package migrate

import "testing"

func TestACheckpointOfVersion1GainsWhatItLeftToNames(t *testing.T) {
	const (
		old = `{"revision": 1, "seed": 18446744073709551615, "data": {"digest": "9 bytes with checksum 0000002a, under --column-order name"},
			"tensors": [{"role": "optimizer", "name": "exp_avg/h.0/w"}]}`
		want = `{"data":{"digest":"9 bytes with checksum 0000002a, with its columns in the order of their names"},"early":false,` +
			`"seed":18446744073709551615,"tensors":[{"name":"exp_avg/h.0/w","of":"h.0/w","role":"optimizer"}]}`
	)
	if got, err := Checkpoint(1, []byte(old)); err != nil || string(got) != want {
		t.Errorf("got %s and %v", got, err)
	}
}
