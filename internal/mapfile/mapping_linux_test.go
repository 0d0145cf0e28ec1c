package mapfile

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"testing"
)

func residentKB(t *testing.T, mapping []byte) string {
	maps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	return string(regexp.MustCompile(fmt.Sprintf(`(?ms)^%x-.*?^Rss: +(\d+)`, address(mapping))).FindSubmatch(maps)[1])
}

func TestShedFreesAMappingsPagesAndLosesNothing(t *testing.T) {
	path, want := t.TempDir()+"/file", bytes.Repeat([]byte("abcd"), 1<<18)
	if err := os.WriteFile(path, want, 0o666); err != nil {
		t.Fatal(err)
	}
	f, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = f.Close() }()
	onHeap := bytes.Clone(f.Bytes)
	before := residentKB(t, f.Bytes)
	Shed(f.Bytes[3:])
	Shed(onHeap)
	if after := residentKB(t, f.Bytes); before != "1024" || after != "0" {
		t.Errorf("%s kB were resident, and then %s", before, after)
	}
	if !bytes.Equal(f.Bytes, want) || !bytes.Equal(onHeap, want) {
		t.Error("the bytes changed")
	}
}
