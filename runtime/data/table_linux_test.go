package data

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// The peak, which also depends on the collector, is measured by BenchmarkTable in bench.
func TestATableKeepsItsCellsAndNotItsText(t *testing.T) {
	const rows = 200_000
	path := filepath.Join(t.TempDir(), "a.csv")
	if err := os.WriteFile(path, []byte("a,label\n"+strings.Repeat("0.12345678901234567,versicolor\n-1.2345678901234567,setosa\n", rows/2)), 0o666); err != nil {
		t.Fatal(err)
	}
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before := heap()
	source, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer source.Close()
	if _, err := source.Bind([]program.Tensor{input("x", ir.F32, 2, 1), classifier()[1]}); err != nil {
		t.Fatal(err)
	}
	for _, after := range []string{"binding", "the digest"} {
		maps, err := os.ReadFile("/proc/self/smaps")
		if err != nil {
			t.Fatal(err)
		}
		rss := regexp.MustCompile(fmt.Sprintf(`(?s)%s\n.*?Rss: +(\d+)`, regexp.QuoteMeta(path))).FindSubmatch(maps)[1]
		if kB, _ := strconv.Atoi(string(rss)); kB<<10 > 2*window {
			t.Errorf("after %s, %d kB of the text are resident", after, kB)
		}
		source.Digest()
	}
	stored := 0
	for _, m := range source.content.(*table).matrices {
		stored += len(m.values)
	}
	if grown := heap() - before; stored != 2*rows*4 || grown > rows {
		t.Errorf("%d cells take %d bytes, and %d more on the heap", 2*rows, stored, grown)
	}
}
