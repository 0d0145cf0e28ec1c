package migrate

import (
	"bytes"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Folder returns the contents of a compiled folder's manifest in the current version.
// Version 3 only adds what a mesh of split replicas needs, which an earlier folder runs without.
func Folder(version int, contents []byte) ([]byte, error) {
	return upgrade([]step{folderTo2, func(object) {}, folderTo4}, version, contents)
}

// folderTo4 marks the code that needs [ProxyFences]. Version 4 also adds tensor maps, and the number of a call's arguments.
func folderTo4(manifest object) {
	if manifest.object("program").object("target").text("sm") == "sm_90a" {
		manifest["unfenced"] = true
	}
}

// ProxyFences mends PTX in which wgmma reads what cp.async wrote with no proxy fence between, and so may see stale operands.
func ProxyFences(ptx []byte) []byte {
	return bytes.ReplaceAll(ptx, []byte("wgmma.fence"), []byte("fence.proxy.async.shared::cta; wgmma.fence"))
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
		part.rename("chores", "hooks")
		part.rename("timetables", "schedules")
		for _, r := range part.objects("routines") {
			describeRoutine(r)
		}
		makeEntries(part)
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

// describeRoutine gives instructions the names of the IR's ops. The name of a control to compare was its message too.
func describeRoutine(r object) {
	for _, in := range r.objects("instrs") {
		if op, renamed := map[string]string{"launch": "call", "broadcast": "replicate"}[in.text("op")]; renamed {
			in["op"] = op
		}
	}
	controls, _ := r["agree"].([]any)
	for i, name := range controls {
		controls[i] = object{"control": name, "about": name}
	}
}

// makeEntries turns each shorter length into an entry point. Its routines were known by a suffix.
func makeEntries(part object) {
	for _, length := range part.objects("lengths") {
		entry := strconv.Itoa(length.number("positions"))
		length["name"] = entry
		delete(length, "routines")
		for _, r := range part.objects("routines") {
			if name, own := strings.CutSuffix(r.text("name"), "_at_"+entry); own {
				r["name"], r["entry"] = name, entry
			}
		}
	}
	part.rename("lengths", "entries")
}
