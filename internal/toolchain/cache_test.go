package toolchain

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/renameio/v2"

	"github.com/dscc-dev/dscc/internal/target"
)

// cachedBuilds returns a machine with stand-in tools, and a function that builds units there.
func cachedBuilds(t *testing.T) (machine, func(target.Target, ...string) string) {
	m := newMachine(t)
	m.installLLC("llc", "19.1.7")
	m.installLinker("ld.lld")
	return m, func(cpu target.Target, units ...string) string {
		t.Helper()
		l := must(Find(cpu))(t)
		m.runs()
		return must(l.Build(t.Context(), cpu, units))(t)
	}
}

func TestOnlyWhatChangedIsRebuilt(t *testing.T) {
	m, build := cachedBuilds(t)
	first := build(target.AVX2, "a", "b")
	m.wantRuns("llc llc ld.lld")
	if again := build(target.AVX2, "a", "b"); again != first {
		t.Errorf("the same build is at %s and %s", first, again)
	}
	m.wantRuns("")
	if build(target.AVX2, "a", "c") == first {
		t.Error("different builds share a path")
	}
	m.wantRuns("llc ld.lld")
	build(target.AVX2, "ab")
	m.wantRuns("llc ld.lld")
	build(target.AVX512, "a", "b")
	m.wantRuns("llc llc ld.lld")
	m.installLLC("llc", "19.1.10")
	build(target.AVX2, "a", "b")
	m.wantRuns("llc llc ld.lld")
}

func TestDamagedEntriesAreRebuilt(t *testing.T) {
	m, build := cachedBuilds(t)
	want := must(os.ReadFile(build(target.AVX2, "a")))(t)
	for pattern, runs := range map[string]string{"*.so": "ld.lld", "*o": "llc ld.lld", "*.key": "llc ld.lld", "*.json": ""} {
		for _, path := range must(filepath.Glob(filepath.Join(os.Getenv("DSCC_CACHE"), pattern)))(t) {
			write(t, path, "damaged")
		}
		if got := must(os.ReadFile(build(target.AVX2, "a")))(t); !bytes.Equal(got, want) {
			t.Errorf("after damage to %s the result is %q, want %q", pattern, got, want)
		}
		m.wantRuns(runs)
	}
}

// The cache holds no state in memory, so goroutines meet in it just as processes do.
func TestConcurrentWritersNeverExposeAPartialFile(t *testing.T) {
	c := &cache{t.TempDir()}
	want := bytes.Repeat([]byte("code"), 1<<16)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for i := range 20 {
				path, _, err := c.fetch(keyOf(strings.Repeat("k", i)), ".so", func() ([]byte, error) { return want, nil })
				if got, _ := os.ReadFile(path); err != nil || !bytes.Equal(got, want) {
					t.Errorf("read %d of %d bytes, error %v", len(got), len(want), err)
				}
			}
		})
	}
	wg.Wait()
	if left := must(filepath.Glob(filepath.Join(c.dir, ".*")))(t); len(left) > 0 {
		t.Errorf("temporary files are left: %v", left)
	}
}

func TestIdleEntriesAreTrimmed(t *testing.T) {
	_, build := cachedBuilds(t)
	dir := os.Getenv("DSCC_CACHE")
	idle, used := build(target.AVX2, "idle"), build(target.AVX2, "used")
	foreign, abandoned := filepath.Join(dir, "mine.so"), filepath.Join(dir, tempPrefix+"1")
	write(t, foreign, "")
	write(t, abandoned, "")
	pending := must(renameio.TempFile(dir, idle))(t) // as a killed writer leaves it
	defer pending.Close()
	for _, e := range must(os.ReadDir(dir))(t) {
		if err := os.Chtimes(filepath.Join(dir, e.Name()), time.Time{}, time.Now().Add(-2*maxIdle)); err != nil {
			t.Fatal(err)
		}
	}
	build(target.AVX2, "used")
	fresh := build(target.AVX2, "fresh")
	for path, want := range map[string]bool{idle: false, abandoned: false, pending.Name(): false, used: true, fresh: true, foreign: true} {
		if _, err := os.Stat(path); (err == nil) != want {
			t.Errorf("%s: kept is %v, want %v", path, err == nil, want)
		}
	}
}

func TestCacheFallsBackToAPrivateFolder(t *testing.T) {
	temp := t.TempDir()
	write(t, filepath.Join(temp, "file"), "")
	t.Setenv("TMPDIR", temp)
	t.Setenv("DSCC_CACHE", filepath.Join(temp, "file", "cache"))
	dir := must(CacheDir())(t)
	if filepath.Dir(dir) != temp {
		t.Fatalf("the cache is in %s", dir)
	}
	if err := os.Chmod(dir, 0o777); err != nil {
		t.Fatal(err)
	}
	_, err := CacheDir()
	wantError(t, err, "not a private", "DSCC_CACHE")
}
