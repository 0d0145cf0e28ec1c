package config

import "testing"

// Python's json.dump writes every character past U+FFFF as two escapes.
func TestPathsKeepTheirCharacters(t *testing.T) {
	text := `{"train_batch_size": 8, "tensorboard": {"enabled": true, "output_path": "a\\ud83d", "job_name": "\ud83d\uDE00 \u00e9"}}`
	c, err := Parse("ds.json", []byte(text), Options{})
	if want := (TensorBoard{true, `a\ud83d`, "😀 é"}); err != nil || c.TensorBoard != want {
		t.Errorf("got %+v and %v; want %+v", c.TensorBoard, err, want)
	}
}
