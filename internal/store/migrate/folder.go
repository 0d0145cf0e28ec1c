package migrate

import (
	"maps"
	"slices"
	"strings"
)

// Folder returns the contents of a compiled folder's manifest in the current version.
func Folder(version int, contents []byte) ([]byte, error) {
	return upgrade([]step{folderTo2}, version, contents)
}

// folderTo2 gives the program a mesh, and says in fields what version 1 left to names.
func folderTo2(manifest object) {
	program := manifest.object("program")
	parts := program.objects("stages")
	if parts == nil {
		parts = []object{program}
	}
	program["mesh"] = meshOf(program.object("settings"), parts)
	for _, part := range parts {
		delete(part, "groups")
		for _, t := range part.objects("tensors") {
			describeTensor(t)
		}
	}
}

// meshOf finds the axes of groups that version 1 gave a size, and a stride or some stages.
func meshOf(settings object, parts []object) object {
	old := object{}
	for _, part := range parts {
		maps.Copy(old, part.object("groups"))
	}
	stages := max(settings.number("stages"), 1)
	nodes := max(old.object("nodes").number("size"), 1)
	replicas := settings.number("ranks") / stages
	if local := old.object("node").number("size"); local > 0 {
		nodes = max(replicas/local, 1)
	}
	var groups []object
	for _, name := range slices.Sorted(maps.Keys(old)) {
		switch g := old.object(name); {
		case g["stages"] != nil:
			groups = append(groups, object{"name": name, "axes": []string{"pipeline"}, "stages": g["stages"]})
		case g.number("stride") > 1:
			groups = append(groups, object{"name": name, "axes": []string{"node"}})
		default:
			groups = append(groups, object{"name": name, "axes": []string{"data"}})
		}
	}
	axes := []object{{"name": "pipeline", "size": stages}, {"name": "node", "size": nodes}, {"name": "data", "size": replicas / nodes}}
	return object{"axes": axes, "groups": groups}
}

func describeTensor(t object) {
	t.rename("drifts", "diverges")
	shape, _ := t["shape"].([]any)
	switch name := t.text("name"); {
	case t.text("role") == "optimizer":
		t["kind"], t["of"], _ = strings.Cut(name, "/")
	case t.text("role") == "scaling" && len(shape) > 0:
		kind, _, _ := strings.Cut(name, ".")
		t["kind"] = kind + "_history"
	}
}
