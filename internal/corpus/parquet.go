package corpus

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"
)

// parquetRecords gives each row as an object. Only the columns that are wanted are read, and the others are null.
func (r *reader) parquetRecords(wanted columns) records {
	return recordsOf(func(emit func(record) bool) error {
		var file *parquet.File
		if err := intact(func() (err error) { file, err = r.openParquet(); return err }); err != nil {
			return err
		}
		place := 0
		for _, group := range file.RowGroups() {
			g := &rowGroup{root: file.Root(), group: group, wanted: wanted}
			for left := group.NumRows(); left > 0; left-- {
				var row []byte
				place++
				if err := intact(func() (err error) { row, err = g.next(); return err }); err != nil {
					return fmt.Errorf("row %d: %w", place, err)
				} else if !emit(record{place, row}) {
					return nil
				}
			}
		}
		return nil
	})
}

func (r *reader) openParquet() (*parquet.File, error) {
	return parquet.OpenFile(r, int64(len(r.Bytes)), parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true), parquet.ReadBufferSize(readBytes))
}

// intact calls the Parquet library, which panics on some damaged files.
func intact(read func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
		if err != nil {
			err = fmt.Errorf("the Parquet file is damaged or cut short (%w); copy or write it again", err)
		}
	}()
	return read()
}

// classNames returns the names that the datasets library stores for a column of class numbers, or nil.
func (r *reader) classNames(column string) (names []string) {
	if r.Format != Parquet {
		return nil
	}
	_ = intact(func() error { // reading the rows reports any damage, and the names are optional
		file, err := r.openParquet()
		if err != nil {
			return err
		}
		var stored struct {
			Info struct{ Features map[string]json.RawMessage }
		}
		var feature struct{ Names []string }
		text, _ := file.Lookup("huggingface")
		if json.Unmarshal([]byte(text), &stored) == nil && json.Unmarshal(stored.Info.Features[column], &feature) == nil {
			names = feature.Names
		}
		return nil
	})
	return names
}

// rowGroup assembles rows from their columns. The library's own assembly gives maps, which lose the order of keys
// that a chat template prints.
type rowGroup struct {
	root   *parquet.Column
	group  parquet.RowGroup
	wanted columns
	leaves map[*parquet.Column]*leaf
}

// leaf is a column of scalars, and those of the current row that have not been written yet.
type leaf struct {
	rows   parquet.RowReader
	row    [1]parquet.Row
	values []parquet.Value
}

func (g *rowGroup) next() ([]byte, error) {
	out := []byte{'{'}
	for _, column := range g.root.Columns() {
		if out = appendKey(out, column.Name()); !g.wanted.has(column.Name()) {
			out = append(out, "null"...)
		} else if err := g.read(column); err != nil {
			return nil, err
		} else {
			out = g.value(out, column)
		}
	}
	return append(out, '}'), nil
}

// read moves each leaf under a column to the next row.
func (g *rowGroup) read(column *parquet.Column) error {
	for _, child := range column.Columns() {
		if err := g.read(child); err != nil {
			return err
		}
	}
	if !column.Leaf() {
		return nil
	}
	if g.leaves == nil {
		g.leaves = map[*parquet.Column]*leaf{}
	}
	if g.leaves[column] == nil {
		g.leaves[column] = &leaf{rows: parquet.NewColumnChunkRowReader(g.group.ColumnChunks()[column.Index():][:1])}
	}
	l := g.leaves[column]
	n, err := l.rows.ReadRows(l.row[:])
	if l.values = l.row[0]; n == 0 || err != nil && !errors.Is(err, io.EOF) {
		return fmt.Errorf("column %q: %w", column.Name(), err)
	}
	return nil
}

// ahead is the values that are left of the first leaf under a column. Their levels say what the column has next.
func (g *rowGroup) ahead(column *parquet.Column) []parquet.Value {
	for !column.Leaf() {
		column = column.Columns()[0]
	}
	return g.leaves[column].values
}

// skipAbsent reports whether a column is null or empty here, and then passes the value with which each leaf says so.
func (g *rowGroup) skipAbsent(column *parquet.Column) bool {
	if g.ahead(column)[0].DefinitionLevel() >= column.MaxDefinitionLevel() {
		return false
	}
	g.skip(column)
	return true
}

func (g *rowGroup) skip(column *parquet.Column) {
	for _, child := range column.Columns() {
		g.skip(child)
	}
	if l := g.leaves[column]; l != nil {
		l.values = l.values[1:]
	}
}

// repeat calls each for every instance of a repeated column.
func (g *rowGroup) repeat(column *parquet.Column, each func()) {
	for more := !g.skipAbsent(column); more; {
		each()
		ahead := g.ahead(column)
		more = len(ahead) > 0 && ahead[0].RepetitionLevel() == column.MaxRepetitionLevel()
	}
}

func (g *rowGroup) value(out []byte, column *parquet.Column) []byte {
	switch {
	case column.Repeated():
		out = append(out, '[')
		g.repeat(column, func() { out = g.instance(appendComma(out), column) })
		return append(out, ']')
	case g.skipAbsent(column):
		return append(out, "null"...)
	}
	return g.instance(out, column)
}

// instance appends a value that is known to be there.
func (g *rowGroup) instance(out []byte, column *parquet.Column) []byte {
	children := column.Columns()
	switch {
	case column.Leaf():
		defer g.skip(column)
		return appendScalar(out, g.ahead(column)[0], is[*format.JsonType](column))
	case is[*format.MapType](column):
		out = append(out, '{')
		entry := children[0].Columns()
		g.repeat(children[0], func() {
			out = appendKey(out, g.ahead(entry[0])[0].String())
			g.skip(entry[0])
			out = g.value(out, entry[1])
		})
		return append(out, '}')
	case is[*format.ListType](column) && len(children[0].Columns()) == 1: // each element is in a group of its own
		out = append(out, '[')
		g.repeat(children[0], func() { out = g.value(appendComma(out), children[0].Columns()[0]) })
		return append(out, ']')
	case is[*format.ListType](column):
		return g.value(out, children[0])
	}
	out = append(out, '{')
	for _, field := range children {
		// A struct has the fields of every row, and null in those that this row was written without.
		if field.Repeated() || !g.skipAbsent(field) {
			out = g.value(appendKey(out, field.Name()), field)
		}
	}
	return append(out, '}')
}

func is[T format.LogicalTypeValue](column *parquet.Column) (ok bool) {
	if logical := column.Type().LogicalType(); logical != nil {
		_, ok = logical.Value.(T)
	}
	return ok
}

func appendScalar(out []byte, v parquet.Value, isJSON bool) []byte {
	switch v.Kind() {
	case parquet.Boolean:
		return strconv.AppendBool(out, v.Boolean())
	case parquet.Int32:
		return strconv.AppendInt(out, int64(v.Int32()), 10)
	case parquet.Int64:
		return strconv.AppendInt(out, v.Int64(), 10)
	case parquet.Float:
		return appendFloat(out, float64(v.Float()), 32)
	case parquet.Double:
		return appendFloat(out, v.Double(), 64)
	}
	if isJSON && json.Valid(v.ByteArray()) {
		return append(out, v.ByteArray()...)
	}
	return appendString(out, v.ByteArray())
}

// appendFloat takes a NaN for a missing value, as pandas does.
func appendFloat(out []byte, x float64, bits int) []byte {
	if math.IsNaN(x) || math.IsInf(x, 0) {
		return append(out, "null"...)
	}
	if x == math.Trunc(x) { // so that a template prints it as Python would
		return strconv.AppendFloat(out, x, 'f', 1, bits)
	}
	return strconv.AppendFloat(out, x, 'g', -1, bits)
}
