package main

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/internal/store/migrate"
	"github.com/dscc-dev/dscc/runtime/data"
)

// What a release has stored must open in every later one, so testdata/formats keeps a sample of each version.

const formats = testdata + "formats/"

var record = flag.Bool("record", false, "write the samples of the current formats to testdata/formats, where they are missing")

var formatsJob = words("--loss", "mse", "--config", formats+"config.json")

func TestCheckpointsOfEveryVersionResume(t *testing.T) {
	t.Parallel()
	train := words("train", tinyModel, formatsJob, "--data", formats+"data.safetensors", "--resume", "--steps")
	for version := 1; version <= checkpoint.Version; version++ {
		sample, dir := fmt.Sprint(formats, "checkpoint-", version), t.TempDir()
		if *record && version == checkpoint.Version && !exists(sample) {
			expect(t, command(t, train, "7", "--ranks", "2", "--seed", "3", "--checkpoint-dir", sample), exitOK)
			expect(t, command(t, train, "14", "--ranks", "2", "--seed", "3", "--checkpoint-dir", t.TempDir(), "--save", sample+"/after-14.safetensors"), exitOK)
		}
		check(t, os.CopyFS(dir, os.DirFS(sample)))
		expect(t, command(t, train, "14", "--checkpoint-dir", dir, "--save", dir+"/got"), exitOK, "after step 7")
		source, err := data.Open(formats + "data.safetensors")
		check(t, err)
		if digest := source.Digest(); !bytes.Contains(readFile(t, sample+"/step-00000007/manifest.json"), []byte(digest)) {
			t.Errorf("version %d: the data's digest is now %q, so resuming would call it other data", version, digest)
		}
		check(t, source.Close())
		got := readTensors(t, dir+"/got")
		for name, want := range readTensors(t, dir+"/after-14.safetensors") {
			for i, x := range want.Floats() {
				if math.Abs(got[name].Float(i)-x) > 1e-5 {
					t.Errorf("version %d: %s[%d] is %v, and was %v in the run that wrote it", version, name, i, got[name].Float(i), x)
				}
			}
		}
	}
}

// The samples are for a GPU, so that they hold no machine code and open on any machine.
func TestCompiledFoldersOfEveryVersionOpen(t *testing.T) {
	t.Parallel()
	for version := 1; version <= folder.Version; version++ {
		path, sample := fmt.Sprint(formats, "compiled-", version, ".zip"), t.TempDir()
		if *record && version == folder.Version && !exists(path) {
			recordFolder(t, path)
		}
		archive, err := zip.OpenReader(path)
		check(t, err)
		check(t, errors.Join(os.CopyFS(sample, archive), archive.Close()))
		if plan := expect(t, command(t, "plan", sample, "--json"), exitOK); !strings.Contains(plan, `"parameters": 12`) {
			t.Errorf("version %d: the plan is %s", version, plan)
		}
		var manifest struct{ Contents json.RawMessage }
		var contents struct{ Program json.RawMessage }
		check(t, json.Unmarshal(readFile(t, filepath.Join(sample, "manifest.json")), &manifest))
		current, err := migrate.Folder(version, manifest.Contents)
		check(t, errors.Join(err, json.Unmarshal(current, &contents)))
		strict := json.NewDecoder(bytes.NewReader(contents.Program))
		strict.DisallowUnknownFields()
		if err := strict.Decode(new(program.Program)); err != nil {
			t.Errorf("version %d: a field would be dropped in silence: %v", version, err)
		}
	}
}

func recordFolder(t *testing.T, path string) {
	var content bytes.Buffer
	folder, archive := t.TempDir(), zip.NewWriter(&content)
	expect(t, command(t, "compile", tinyModel, formatsJob, "--ranks", "2", "--target", "sm_80", "-o", folder), exitOK)
	check(t, errors.Join(archive.AddFS(os.DirFS(folder)), archive.Close()))
	check(t, os.WriteFile(path, content.Bytes(), 0o666))
}

// A checksum shows only that a manifest is as it was written, and not that it makes sense.
func TestAnImpossibleProgramInAFolderIsRefused(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(*program.Program){
		"more stages than ranks": func(p *program.Program) { p.Settings.Stages = 8 },
		"a missing stage":        func(p *program.Program) { p.Settings.Stages, p.Stages = 1, []*program.Program{nil} },
		"another mesh":           func(p *program.Program) { p.Mesh.Axes[0].Size++ },
		"a tensor map past its buffer": func(p *program.Program) {
			p.Kernels[0].TensorMaps = []program.TensorMap{{ElementBytes: 4, Extents: []int{1 << 20}, Box: []int{4}}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "folder")
			expect(t, command(t, "compile", tinyModel, formatsJob, "--ranks", "2", "-o", dir), exitOK)
			manifest, err := folder.Open(dir)
			check(t, err)
			damage(&manifest.Program)
			check(t, errors.Join(os.Remove(filepath.Join(dir, "manifest.json")), folder.Format.Write(dir, manifest)))
			expect(t, command(t, "plan", dir), exitBadInput, "is damaged")
		})
	}
}
