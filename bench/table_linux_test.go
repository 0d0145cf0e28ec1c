package bench

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/dscc-dev/dscc/ir/nn"
)

// csvFile describes a table of random cells with a column of labels.
type csvFile struct {
	name     string
	features int
	long     bool // 17 digits for each number, and not one
	named    bool // the classes are words
	quoted   bool // the header and a first column of row numbers are quoted, as R writes them
	utf16    bool
}

// BenchmarkTable trains on CSV files with 100 MB of cells, at 4 bytes each. peak/cells is the command's peak resident
// memory, less that of the same run on a few rows, over the size of the cells.
func BenchmarkTable(b *testing.B) {
	const cellBytes, fewRows = 100e6, 8
	command := commandToMeasure(b)
	for _, f := range []csvFile{
		{name: "tall/short", features: 1},
		{name: "tall/long/names", features: 1, long: true, named: true},
		{name: "medium/short/utf16", features: 64, utf16: true},
		{name: "medium/long/utf16/names", features: 64, long: true, utf16: true, named: true},
		{name: "medium/long/quoted", features: 64, long: true, quoted: true},
		{name: "wide/short", features: 100_000},
		{name: "wide/long/names", features: 100_000, long: true, named: true},
	} {
		b.Run(f.name, func(b *testing.B) {
			dir, rows := b.TempDir(), 1+cellBytes/4/(f.features+1)
			model, small, large := filepath.Join(dir, "model.ir"), filepath.Join(dir, "small.csv"), filepath.Join(dir, "large.csv")
			must(0, os.WriteFile(model, []byte(must(nn.MLP(nn.MLPConfig{Batch: 4, Sizes: []int{f.features, 2}})).String()), 0o666))
			f.write(small, fewRows)
			f.write(large, rows)
			train := func(data string) (peak int64, took time.Duration) {
				return measure(b, command, "train", model, "--loss", "cross_entropy", "--data", data, "--steps", "10",
					"--set", "optimizer.params.lr=1e-7", "--save", filepath.Join(dir, "weights"))
			}
			train(small) // fills the cache, so that no later run includes LLVM
			least, quickest := train(small)
			for b.Loop() {
				peak, took := train(large)
				b.ReportMetric(float64(peak-least)/float64(4*rows*(f.features+1)), "peak/cells")
				b.ReportMetric((took - quickest).Seconds(), "cpu-s")
			}
		})
	}
}

func (f csvFile) write(path string, rows int) {
	file := must(os.Create(path))
	var text io.Writer = file
	if f.utf16 {
		text = transform.NewWriter(file, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder())
	}
	w, random, classes := bufio.NewWriterSize(text, 1<<16), rand.New(rand.NewPCG(1, 2)), []string{"0", "1"}
	if f.named {
		classes = []string{"versicolor", "setosa"}
	}
	var line []byte
	name := "x%d,"
	if f.quoted {
		line, name = []byte(`"",`), `"x%d",`
	}
	for column := range f.features {
		line = fmt.Appendf(line, name, column)
	}
	must(w.Write(append(line, "label\n"...)))
	for row := range rows {
		if line = line[:0]; f.quoted {
			line = fmt.Appendf(line, `"%d",`, row+1)
		}
		for range f.features {
			if f.long {
				line = append(strconv.AppendFloat(line, random.Float64()-0.5, 'f', 17, 64), ',')
			} else {
				line = append(line, byte('0'+random.IntN(10)), ',')
			}
		}
		must(w.Write(append(append(line, classes[row%2]...), '\n')))
	}
	must(0, cmp.Or(w.Flush(), file.Close()))
}
