package data

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

func asTables(files []file) []file {
	for i := range files {
		if files[i].name = "a.csv"; files[i].inputs == nil {
			files[i].inputs = classifier()
		}
	}
	return files
}

func tables() (files []file) {
	want := [][]float64{{1234.5, -2, 0.25, 3}, {1, 0}}
	for _, text := range []string{
		"a,b,label\n1234.5,-2,1\n.25,3,0",
		"\ufeffa;b;Label\r\n1.234,5;-2;1\r\n0,25;3;0\r\n;;\r\n",
		"a;b;label\r1234,5;-2;1\r0,25;3;0\r",
		"sep=;\na;b;label\n1 234,5;−2;1\n25 %;3;0\n",
		"Results,,\nRun of 2024,7,\n\ny,a,b,\n1,\"1,234.50\",(2),\n0,25%,$3,\n",
		",a,b,target\n0,1234.5,-2,1.0\n1,2.5E-01,3,0.0\n",
		"a|b|Unnamed: 0|label\n1234.5|-2|1|TRUE\n# more\na|b|Unnamed: 0|label\n0.25|3|2|FALSE\n",
		"0,1,class\n1234.5,-2,yes\n0.25,3,no\n",
		"a,b,label\n1234.5,-2,y\n0.25,3,n\n",
		"x,y,class\n1234.5,-2,1\n0.25,3,0\n",
		"a,b,label\r\n1234.5,-2,1\r\n0.25,3,\"0\"\x1a\x1a",
		"a,b,label\r1234.5,-2,1\r0.25,3,0\r\x1a",
		"# a b label\n1234.5 -2 1\n0.25 3 0\n",
		"\xff\xfe" + strings.Join(strings.Split("a\tb\ty\n1234.5\t-2\t1\n0.25\t3\t0\n", ""), "\x00") + "\x00",
	} {
		files = append(files, file{content: text, want: want})
	}
	last, id := Options{Labels: []string{"last"}}, Options{Ignore: []string{"id"}}
	files = append(files,
		file{content: "1,1234.5,-2\n0,0.25,3\n", options: Options{Labels: []string{"first"}}, want: want},
		file{content: "A title\n1234.5,-2,y\n0.25,3,n\n", options: last, want: want},
		file{content: "# some test data\n1234.5 -2 1\n0.25 3 0\n", options: last, want: want},
		file{content: ",0,1,2\n0,1234.5,-2,1\n1,0.25,3,0\n", options: last, want: want},
		file{content: "id,a,b,label\n\"7\n7\",1234.5,-2,2\n8\",0.25,3,1\n", options: Options{Ignore: id.Ignore, Classes: []string{"1", "2"}}, want: want},
		file{content: "a;b;label\n1.234;2;1\n3;4;0\n", options: Options{Decimal: ','}, want: [][]float64{{1234, 2, 3, 4}, {1, 0}}},

		file{content: "a;b;label\n1.234;2;1\n3;4;0\n", refusal: `line 2, column "a": "1.234" could have a decimal mark or a thousands`},
		file{content: "a,b,label\n\"1,234\",2,1\n3,4,0\n", refusal: "Options.Decimal"},
		file{content: "a;b;label\n1,5;2.5;1\n3;4;0\n", refusal: `"2.5" has another decimal mark`},
		file{content: "a,b,label\n#DIV/0!,2,1\n3,4,0\n5,6,0\n", refusal: `line 2, column "a": "#DIV/0!" is not a number`},
		file{content: "a,b,label\n1,2,1\n#N/A,#REF!,#N/A\n5,6,0\n", refusal: `line 3, column "a"`},
		file{content: "a,b,label\n1,2,1\n3,,0\n", refusal: `line 3, column "b": "" is missing`},
		file{content: "a,b,label\n,,cat\n1,2,cat\n3,4,dog\n", refusal: `a.csv: line 2, column "a": "" is missing`},
		file{content: "a,b,label\n-,kg,\n1,2,1\n3,4,0\n", refusal: `Options.IgnoreRows "kg"`},
		file{content: "a,b,label\n1234.5,-2,1\n1,n/a,1\n.25,3,0\n", options: Options{IgnoreRows: []string{"n/a"}}, want: want, notice: "leaves out 1 of the rows"},
		file{content: "a,b,label\n1,2,1\n3,4,0\n5", refusal: `line 4, column "b": "" is missing`},
		file{content: "7,,\n1,2,1\n3,4,0\n", options: last, refusal: `line 1, column 2: "" is missing`},
		file{content: "a,b,label\n1,2,1\n3,4,0\n1,000,4,0\n", refusal: "line 4 has 4 cells"},
		file{content: "a,b,label,id\n1,2,1,\"x\n3,4,0,y\n5,6,0,z\n", options: id, refusal: "line 2 opens a quote"},
		file{content: "a,b,label\n1,2,1\n3,4,2\n", refusal: `line 3, column "label" is 2, but input "labels" takes 0 to 1`},
		file{content: "a,b,label\n1,2,cat\n3,4,0\n", refusal: `line 2, column "label": "cat" is not a number`},
		file{content: "a,b,label\n1,2,cat\n3,4,n/a\n5,6,dog\n", refusal: `line 3, column "label": "n/a" is missing`},
		file{content: "a,b,label\n1,2,cat\n3,4,cat\n", refusal: "the labels name 1 classes"},
		file{content: "id,a,b,label\n7,1,2,1\n8,3,4,0\n", refusal: "takes 2 numbers, and the table has 3 columns"},
		file{content: "1,2,1\n3,4,0\n", refusal: "Options.Labels first"},
		file{content: "x,y,kind\n1,0,1\n3,1,0\n", refusal: "name it with Options.Labels"},
		file{content: "class,age,y\n1,0,1\n0,1,0\n", refusal: "choose with Options.Labels"},
		file{content: "class,a,b\n1,1234.5,-2\n0,0.25,3\n", want: want, notice: `the label is the column "class"`},
		file{content: "a,b,label\n1,2,1\nb,a,label\n4,3,0\n", refusal: "line 3 names the columns again, in another order than line 1"},
		file{content: "a,b,notes,label\n1,2,,1\n3,4,,0\n", refusal: "Options.Ignore"},
		file{content: "x,y,z\n1,0,1\n3,1,0\n", refusal: "name it with Options.Labels"},
		file{content: "a,b,label\nr1,1,2,1\nr2,3,4,0\n", refusal: "line 1 names 3 columns, and line 2 has 4"},
		file{content: "a,b,,label\n" + strings.Repeat("1,2,,1\n", headRows) + "3,4,5,0\n", refusal: "gives column 3 no name"},
	)

	// Each of these is refused with the option that settles it, and read with that option.
	for _, f := range []struct {
		content, refusal string
		unsettled        Options
		settle           func(*Options)
	}{
		{"a,b,label\ncm,kg,\n1234.5,-2,1\n0.25,3,0\n", `Options.IgnoreRows "cm"`, Options{}, func(o *Options) { o.IgnoreRows = []string{"cm"} }},
		{"a,b,label\n1234.5,-2,1\n0.25,3,0\nSource: us\n", `Options.IgnoreRows "Source: us"`, Options{}, func(o *Options) { o.IgnoreRows = []string{"Source: us"} }},
		{"id,a,b,label\nu,1234.5,-2,1\nv,0.25,3,0\nSum,1234.75,1,1\n", `line 4 may sum up`, id, func(o *Options) { o.IgnoreRows = []string{"Sum"} }},
		{"id,a,b,label\nu,1234.5,-2,1\nSubtotal,1234.5,-2,1\nv,0.25,3,0\n", `line 3 may sum up`, id, func(o *Options) { o.IgnoreRows = []string{"Subtotal"} }},
		{"label,a,b\ngood,1234.5,-2\naverage,0.25,3\n", "Options.Classes", Options{}, func(o *Options) { o.Classes = []string{"average", "good"} }},
		{"a,b,note,label\n1234.5,-2,fine,1\n0.25,3,,0\n", `line 2, column "note"`, Options{}, func(o *Options) { o.Ignore = []string{"note"} }},
		{",a,b,label\n7,1234.5,-2,1\n3,0.25,3,0\n", "Options.Ignore 1", Options{}, func(o *Options) { o.Ignore = []string{"1"} }},
		{",0,1,label\n7,1234.5,-2,1\n3,0.25,3,0\n", `Options.Ignore ""`, Options{}, func(o *Options) { o.Ignore = []string{""} }},
		{"a,class,target\n1234.5,-2,1\n0.25,3,0\n", "choose with Options.Labels", Options{}, func(o *Options) { o.Labels = []string{"target"} }},
		{"0,1,2\n1234.5,-2,1\n0.25,3,0\n", "add Options.Header 1, or Options.Header none", last, func(o *Options) { o.Header = 1 }},
		{"a,b,7\n1234.5,-2,1\n0.25,3,0\n", "line 1 may be the header or a sample", last, func(o *Options) { o.Header = 1 }},
		{"a,b,c\nkg,cm,m\n1234.5,-2,1\n0.25,3,0\n", "line 1 or line 2", last, func(o *Options) { o.Header, o.IgnoreRows = 1, []string{"kg"} }},
	} {
		settled := f.unsettled
		f.settle(&settled)
		files = append(files, file{content: f.content, options: f.unsettled, refusal: f.refusal}, file{content: f.content, options: settled, want: want})
	}
	return asTables(append(files, file{content: "0,1,2\n1,3,4\n", options: Options{Labels: []string{"1"}, Header: NoHeader}, want: [][]float64{{1, 2, 3, 4}, {0, 1}}}))
}

func orders() (files []file) {
	// The cells of the columns, in the order that the model must get them, are 1 to 4 and 5 to 8.
	table := func(names string, order ...int) (text string) {
		for _, cells := range [][]string{strings.Split(names, ","), {"1", "2", "3", "4"}, {"5", "6", "7", "8"}} {
			for _, column := range order {
				text += cells[column] + ","
			}
			text += "\n"
		}
		return text
	}
	flat, image := []program.Tensor{input("x", ir.F32, 2, 4)}, []program.Tensor{input("x", ir.F32, 2, 2, 2)}
	want, untrained := [][]float64{{1, 2, 3, 4, 5, 6, 7, 8}}, Options{Untrained: true}
	for _, names := range []string{"pixel8,pixel9,Pixel10,pixel11", "9x9,9x10,10x9,10x10", "a,b,c,d", "w0.5,w5.25,w10,w14.75", "-2 V,-1 V,0 V,1 V"} {
		for _, order := range [][]int{{0, 1, 2, 3}, {3, 2, 1, 0}, {2, 0, 3, 1}} {
			files = append(files, file{content: table(names, order...), inputs: image, want: want})
		}
	}
	const free = "age,Height,x2,x10"
	recorded := Layout{Columns: []string{"x10", "age", "x2", "Height"}, Sorted: true}
	return asTables(append(files,
		file{content: table(free, 0, 1, 2, 3), inputs: flat, want: want},
		file{content: table(free, 3, 1, 0, 2), options: untrained, inputs: flat, want: want, notice: `"age", "Height", "x2", "x10"`},
		file{content: table(free, 3, 1, 0, 2), options: Options{ColumnOrder: ByName}, inputs: image, want: want},
		file{content: table("x10,age,x2,Height", 0, 1, 2, 3), options: Options{ColumnOrder: InFile}, inputs: image, want: want},
		file{content: table("x10,age,x2,Height", 2, 3, 1, 0), options: Options{Like: recorded}, inputs: image, want: want},
		file{content: "1,2,3,4\n5,6,7,8\n", options: Options{Like: recorded, ColumnOrder: InFile}, inputs: flat, want: want},
		file{content: "b,label,a\n2,cat,1\n4,dog,3\n", options: Options{Like: Layout{Columns: []string{"a", "b"}, Classes: []string{"dog", "cat"}}}, want: [][]float64{{1, 2, 3, 4}, {1, 0}}},

		file{content: table(free, 3, 1, 0, 2), inputs: flat, refusal: "in which order the model learnt the columns; add Options.ColumnOrder file"},
		file{content: table(free, 3, 1, 0, 2), options: untrained, inputs: image, refusal: "needs its numbers in a certain order"},
		file{content: table("pm1,pm10,pm25,pm100", 1, 2, 0, 3), inputs: flat, refusal: "Options.ColumnOrder file"},
		file{content: table("t-3,t-2,t-1,t-0", 0, 1, 2, 3), inputs: flat, refusal: "Options.ColumnOrder file"},
		file{content: table("x0_y0,x1_y0,x0_y1,x1_y1", 0, 1, 2, 3), options: untrained, inputs: image, refusal: "Options.ColumnOrder file"},
		file{content: table("a,b,b,c", 0, 1, 2, 3), options: untrained, inputs: flat, refusal: `columns 2 and 3 are both called "b"`},
		file{content: "1,2,3,4\n5,6,7,8\n", options: Options{Like: recorded}, inputs: flat, refusal: "the table has no header"},
		file{content: "a,b,label\n1,2,1\n3,4,0\n", options: Options{Like: Layout{Columns: []string{"1", "2"}}}, refusal: `there is no column "1"`},
	))
}

// Cells are stored as float32, and no input may be able to tell.
func TestCellsThatFloat32WouldRound(t *testing.T) {
	for _, c := range []struct {
		cell    string
		dtype   ir.DType
		want    float64
		refusal string
	}{
		{cell: "0.1", dtype: ir.F32, want: float64(float32(0.1))},
		{cell: "0.1", dtype: ir.F64, want: 0.1},
		{cell: "16777217", dtype: ir.F32, want: 1 << 24},
		{cell: "-16777217", dtype: ir.I32, want: -1<<24 - 1},
		{cell: "4294967297", dtype: ir.I64, want: 1<<32 + 1},
		{cell: "2147483648", dtype: ir.I32, refusal: "is 2147483648, but"},
		{cell: "1.00000001", dtype: ir.I64, refusal: "is 1.00000001, but"},
		{cell: "1e-60", dtype: ir.Bool, refusal: "is 1e-60, but"},
		{cell: "65504.0001", dtype: ir.F16, refusal: "is 65504.0001, but"},
		{cell: "-1e39", dtype: ir.F32, refusal: "is -1e+39, but"},
	} {
		for column, inputs := range map[string][]program.Tensor{
			"a":     {input("x", c.dtype, 2, 1), input("labels", ir.F32, 2)},
			"label": {input("x", ir.F32, 2, 1), input("labels", c.dtype, 2)},
		} {
			f := file{name: "a.csv", content: "a,label\n1,1\n\n# a remark\n" + c.cell + ",0\n", inputs: inputs, want: [][]float64{{1, c.want}, {1, 0}}}
			if column == "label" {
				f.content, f.want = strings.Replace(f.content, c.cell+",0", "0,"+c.cell, 1), [][]float64{{1, 0}, {1, c.want}}
			}
			if c.refusal != "" {
				f.refusal = fmt.Sprintf("line 5, column %q %s", column, c.refusal)
			}
			f.check(t)
		}
	}
}

func TestWhatLiesBeyondTheStartOfATable(t *testing.T) {
	start := "a,b,label\n1,2,1\n" + strings.Repeat("# "+strings.Repeat("-", 1000)+"\n", 2*window/1000)
	for _, f := range asTables([]file{
		{content: start + "3,4,0\n\x1a", want: [][]float64{{1, 2, 3, 4}, {1, 0}}},
		{content: start + "3,4,0\n\x00\x00", refusal: "this is not text"},
	}) {
		f.check(t)
	}
}

func TestBindingATableAgainLeavesEarlierSetsWhole(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a.csv")
	if err := os.WriteFile(path, []byte("a,b\n16777217,2\n3,4\n"), 0o666); err != nil {
		t.Fatal(err)
	}
	source, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer source.Close()
	types := []ir.DType{ir.F32, ir.I32, ir.F32, ir.F64}
	sets := make([]*Set, len(types))
	for i, dtype := range types {
		if sets[i], err = source.Bind([]program.Tensor{input("x", dtype, 2, 2)}); err != nil {
			t.Fatal(err)
		}
	}
	for i, want := range []float64{1 << 24, 1<<24 + 1, 1 << 24, 1<<24 + 1} {
		if got := firstBatch(t, sets[i], []program.Tensor{input("x", types[i], 2, 2)})[0][0]; got != want {
			t.Errorf("set %d, of %v, begins with %v; want %v", i, types[i], got, want)
		}
	}
}

// A checkpoint must not resume on the same file with its columns in another order.
func TestTheDigestHasTheOrderOfColumns(t *testing.T) {
	path, digests := filepath.Join(t.TempDir(), "a.csv"), map[ColumnOrder]string{}
	if err := os.WriteFile(path, []byte("width,age\n1,2\n"), 0o666); err != nil {
		t.Fatal(err)
	}
	for _, order := range []ColumnOrder{"", ByName, InFile} {
		source, err := OpenWith(path, Options{ColumnOrder: order})
		if err != nil {
			t.Fatal(err)
		}
		defer source.Close()
		digests[order] = source.Digest()
	}
	if digests[""] != digests[ByName] || digests[""] == digests[InFile] {
		t.Errorf("the digests are %q", digests)
	}
}

func TestAnArrayIsNotTakenToHaveSortedColumns(t *testing.T) {
	sorted := Layout{Columns: []string{"age", "mass"}, Sorted: true}
	for _, f := range []file{
		{options: Options{Like: sorted}, refusal: `"age", "mass"; use a table, or if the data is in that order, add Options.ColumnOrder file`},
		{options: Options{Like: sorted, ColumnOrder: InFile}},
		{options: Options{Like: Layout{Columns: []string{"x1", "x2"}}}},
	} {
		f.name, f.content = "a.npy", npy("<f4", "False", "(2, 2)", pack([]float32{1, 2, 3, 4}))
		f.inputs, f.want = classifier()[:1], [][]float64{{1, 2, 3, 4}}
		f.check(t)
	}
}

func TestTheNoticeOfClassesListsTen(t *testing.T) {
	inputs, text, notices := classifier(), "a,b,label\n", ""
	inputs[1].Limit = 12
	for class := range inputs[1].Limit {
		text += fmt.Sprintf("1,2,%c\n", 'a'+class)
	}
	_, err := bindFile(t, "a.csv", text, Options{Warn: func(message string) { notices += message }}, inputs...)
	if want := `are "a", "b", "c", "d", "e", "f", "g", "h", "i", "j" and 2 more`; err != nil || !strings.Contains(notices, want) {
		t.Errorf("got %q and %v; want %s", notices, err, want)
	}
}
