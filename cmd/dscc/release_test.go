package main

import (
	"archive/zip"
	"errors"
	"os"
	"path/filepath"
	goruntime "runtime"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/ir"
)

// The samples hold machine code for x86-64 Linux, so elsewhere they are only opened.
func TestFoldersOfTheFirstReleaseTrainAsTheyDid(t *testing.T) {
	t.Parallel()
	archive, err := zip.OpenReader(formats + "strategies-1.zip")
	check(t, err)
	samples := t.TempDir()
	check(t, errors.Join(os.CopyFS(samples, archive), archive.Close()))
	for _, name := range []string{"pipeline", "hybrid-lengths", "slowmo", "fp8-buffers"} {
		t.Run(name, func(t *testing.T) {
			at := func(file string) string { return filepath.Join(samples, name, file) }
			if _, err := ir.Parse(string(readFile(t, at("folder/final.ir")))); err != nil {
				t.Errorf("its IR text: %v", err)
			}
			expect(t, command(t, "plan", at("folder"), "--html", at("plan.html")), exitOK)
			manifest, err := folder.Open(at("folder"))
			check(t, err)
			final, err := manifest.IR(at("folder"))
			check(t, err)
			if text := final.String(); !strings.Contains(text, `params=["h.`) || !strings.Contains(text, `@backward phase "backward"`) {
				t.Errorf("the IR lacks phases, or the parameters of its buckets:\n%s", text)
			}
			expect(t, command(t, "compile", at("folder"), "-o", at("again")), exitOK)
			if goruntime.GOOS != "linux" || goruntime.GOARCH != "amd64" {
				t.Skip("this machine cannot run the code")
			}
			run := words("--data", filepath.Join(samples, "data.safetensors"), "--no-shuffle", "--steps", "6", "--save")
			expect(t, command(t, "train", at("folder"), run, at("straight")), exitOK)
			expect(t, command(t, "train", at("again"), run, at("resumed"), "--checkpoint-dir", at("checkpoints"), "--resume"), exitOK, "after step 3")
			for _, file := range []string{"straight", "resumed"} {
				got := readTensors(t, at(file))
				for name, want := range readTensors(t, at("after-6.safetensors")) {
					if !got[name].Equal(want) {
						t.Errorf("%s: %s is not what the release trained", file, name)
					}
				}
			}
		})
	}
}
