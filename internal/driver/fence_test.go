package driver

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/internal/store/manifest"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

func TestOnlyAnOlderFolderGetsProxyFences(t *testing.T) {
	model, err := nn.MLP(nn.MLPConfig{Batch: 64, Sizes: []int{64, 64}})
	check(t, err)
	p, err := Compile(model, Job{Target: "sm_90a", Loss: passes.MSE, Set: []string{"bf16.enabled=true"}})
	check(t, err)
	dir := filepath.Join(t.TempDir(), "folder")
	check(t, p.WriteFolder(t.Context(), dir, func() error { return nil }))
	for version, mended := range map[int]bool{3: true, 4: false} {
		m, err := folder.Open(dir)
		check(t, err)
		m.Unfenced = false
		check(t, os.Remove(filepath.Join(dir, manifest.File)))
		check(t, manifest.Format{Name: folder.Format.Name, Version: version}.Write(dir, m))
		opened, err := Load(dir, Job{})
		check(t, err)
		if got := bytes.Contains(opened.code, []byte("fence.proxy.async.shared::cta; wgmma.fence")); got != mended {
			t.Errorf("version %d: fences were added: %v", version, got)
		}
		check(t, opened.Close())
	}
}
