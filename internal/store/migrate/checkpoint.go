package migrate

import (
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// Checkpoint returns the contents of a checkpoint's manifest in the current version.
// Version 3 only adds a sharding's deals, which an earlier reader would ignore, so it needs no step.
func Checkpoint(version int, contents []byte) ([]byte, error) {
	return upgrade([]step{checkpointTo2}, version, contents)
}

// checkpointTo2 says in a field which parameter each optimizer state belongs to, marks the first release's
// checkpoints, which had no revision, and takes the name of a flag out of the data's digest.
func checkpointTo2(manifest object) {
	manifest["early"] = manifest.number("revision") == 0
	delete(manifest, "revision")
	data := manifest.object("data")
	if digest, _, sorted := strings.Cut(data.text("digest"), ", under "); sorted {
		data["digest"] = digest + ", with its columns in the order of their names"
	}
	for _, t := range manifest.objects("tensors") {
		if t.text("role") == "optimizer" {
			_, t["of"], _ = strings.Cut(t.text("name"), "/")
		}
	}
}

// Early reconciles a checkpoint of the first release with a job. That release took some buffers for constants,
// which it did not save, and others for parameters, which it trained.
type Early struct {
	Saved   map[string]ir.Role // the checkpoint's parameters and buffers, by name
	Trained map[string]bool    // the parameters that the job trains
}

// Find returns the role under which the checkpoint has one of the job's tensors. It is not ok for a buffer that was
// a constant then, which keeps the model's value.
func (e Early) Find(role ir.Role, name string) (saved ir.Role, ok bool) {
	if role != ir.Buffer {
		return role, true
	}
	saved, ok = e.Saved[name]
	return saved, ok
}

// Obsolete reports whether the optimizer state of a parameter is to be dropped, because that is no longer trained.
func (e Early) Obsolete(parameter string) bool {
	_, saved := e.Saved[parameter]
	return saved && !e.Trained[parameter]
}
