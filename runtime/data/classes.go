package data

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
)

// This file reads a table's labels, which are numbers or the names of classes.

// labelReader collects the labels as the rows go by.
type labelReader struct {
	*table
	// Unless the options list the classes, one column that begins with a word is taken to name them.
	found     map[string]int // each name's number, in order of appearance
	notNumber error          // of that first word, should a number follow it
}

func (t *table) newLabelReader() (_ *labelReader, err error) {
	l, storage := &labelReader{table: t}, f32
	t.classes, t.classOf = t.options.Classes, map[string]int{}
	for i, name := range t.classes {
		t.classOf[norm.NFC.String(name)] = i
	}
	if first := t.firstSample(); t.classes == nil && len(t.labels) == 1 && !isNumber(first.cell(t.labels[0])) {
		_, l.notNumber = t.label(first, t.labels[0])
		l.found, storage = map[string]int{}, i32
	}
	t.y, err = t.newMatrix(storage, t.labels)
	return l, err
}

// label reads a number, or the name of a class that the options list.
func (t *table) label(r row, column int) (y float64, err error) {
	cell := r.cell(column)
	switch class, named := t.classOf[cell]; {
	case named:
		return float64(class), nil
	case t.options.Classes == nil || isMissing(cell):
		y, err = t.notation.parse(cell)
	default:
		err = fmt.Errorf("is none of the classes %s; correct it, or list them all with %v", show.Names(t.classes), option.Classes)
	}
	if err != nil {
		return 0, fmt.Errorf("%s: %.40q %w", t.position(r.line, column), cell, err)
	}
	return y, nil
}

func (l *labelReader) read(r row) {
	if l.found != nil {
		l.readName(r)
	} else if l.labelErr == nil {
		l.labelErr = l.y.addRow(r, l.labels, l.label)
	}
}

func (l *labelReader) readName(r row) {
	cell := r.cell(l.labels[0])
	class, known := l.found[cell]
	switch {
	case known:
	case isNumber(cell):
		l.found, l.labelErr = nil, l.notNumber
	case !isMissing(cell):
		class = len(l.found)
		l.found[strings.Clone(cell)] = class
	case l.labelErr == nil:
		_, l.labelErr = l.label(r, l.labels[0])
	}
	l.y.add(float64(class))
}

// finish numbers the classes that were found in the order of their names.
func (l *labelReader) finish() {
	if len(l.found) == 0 {
		return
	}
	l.classes = slices.Sorted(maps.Keys(l.found))
	sorted := make([]uint32, len(l.classes))
	for class, name := range l.classes {
		sorted[l.found[name]], l.classOf[name] = uint32(class), class
	}
	for label := range slices.Chunk(l.y.values, i32.size) {
		le.PutUint32(label, sorted[le.Uint32(label)])
	}
}
