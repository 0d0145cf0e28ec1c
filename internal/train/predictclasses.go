package train

import (
	"bufio"
	"context"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime/data"
)

// Listing is a format for a file of predicted classes.
type Listing int

// The formats.
const (
	JSONLines Listing = iota
	JSON
	CSV
	TSV
)

// SaveClasses is [SavePredictions] for a source that names its classes. It writes each sample's likeliest class as its
// label, with that one's probability. It returns the number of samples, or 0 in a process that does not hold rank 0.
func SaveClasses(ctx context.Context, p *driver.Program, source *data.Source, path string, format Listing, o EvalOptions) (samples int, err error) {
	r, err := newPredictor(p, source, o)
	if err != nil {
		return 0, err
	}
	classes, logits := source.Layout().Classes, r.outputs[0]
	if logits.Rank() != 2 || logits.Shape[1] != len(classes) {
		return 0, badinput.Errorf("the output %q is %v, and there are %d classes; give the model that was trained on them", logits.Name, logits.Type, len(classes))
	}
	wrote, err := r.save(ctx, p, path, o, func(w io.Writer, predict func(each func(Prediction) error) error) error {
		list := newLister(w, format)
		if err := predict(func(rows Prediction) error {
			t := rows.Outputs[logits.Name]
			for row := range t.Shape[0] {
				class, probability := likeliest(t, row)
				list.add(classes[class], float32(probability))
			}
			return nil
		}); err != nil {
			return err
		}
		return list.end()
	})
	if !wrote {
		return 0, err
	}
	return r.samples, nil
}

// likeliest is the place and the value of the largest element of a row's softmax.
func likeliest(logits *ir.Tensor, row int) (class int, probability float64) {
	classes, sum := logits.Shape[1], 0.0
	at := func(class int) float64 { return logits.Float(row*classes + class) }
	for i := range classes {
		if at(i) > at(class) {
			class = i
		}
	}
	for i := range classes {
		if sum++; at(i) != at(class) { // two infinities have no difference
			sum += math.Expm1(at(i) - at(class))
		}
	}
	return class, 1 / sum
}

// lister writes a listing. Its writer keeps the first error until the end.
type lister struct {
	format Listing
	out    *bufio.Writer
	table  *csv.Writer // nil for JSON
	rows   int
}

func newLister(w io.Writer, format Listing) *lister {
	l := &lister{format: format, out: bufio.NewWriter(w)}
	if format == CSV || format == TSV {
		if l.table = csv.NewWriter(l.out); format == TSV {
			l.table.Comma = '\t'
		}
		_ = l.table.Write([]string{"label", "probability"})
	}
	return l
}

func (l *lister) add(label string, probability float32) {
	name, _ := json.Marshal(label) // a string cannot fail
	number := strconv.FormatFloat(float64(probability), 'g', -1, 32)
	switch l.rows++; {
	case l.table != nil:
		_ = l.table.Write([]string{label, number})
	case l.format == JSONLines:
		fmt.Fprintf(l.out, `{"label":%s,"probability":%s}`+"\n", name, number)
	case l.rows == 1:
		fmt.Fprintf(l.out, "[\n"+`{"label":%s,"probability":%s}`, name, number)
	default:
		fmt.Fprintf(l.out, ",\n"+`{"label":%s,"probability":%s}`, name, number)
	}
}

func (l *lister) end() error {
	if l.table != nil {
		l.table.Flush()
	} else if l.format == JSON {
		fmt.Fprint(l.out, "\n]\n")
	}
	return l.out.Flush()
}
