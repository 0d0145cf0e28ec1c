package corpus

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
)

// This file settles a classifier's classes, and numbers the labels by them.

// labelSet is the labels of a corpus, in the order in which they appear.
type labelSet struct {
	names   []string
	places  []string // of the first sample with each
	numbers map[string]int32
	stored  []string // what a Parquet file calls the classes that its labels number
}

func (l *labelSet) add(name string, where func() string) int32 {
	n, ok := l.numbers[name]
	if !ok {
		if l.numbers == nil {
			l.numbers = map[string]int32{}
		}
		n = int32(len(l.names))
		l.numbers[name], l.names, l.places = n, append(l.names, name), append(l.places, where())
	}
	return n
}

func (b *builder) readClassNames() {
	if c, ok := b.encoder.(*classifier); ok {
		for _, column := range c.labels {
			if b.labels.stored == nil {
				b.labels.stored = b.file.classNames(column)
			}
		}
	}
}

func (b *builder) choosesOneClass() bool {
	problem := b.model.ProblemType()
	return b.model.Task() != hf.TokenClassification && problem != hf.MultiLabel && problem != hf.Regression
}

// classesShown is enough for the digits.
const classesShown = 10

func (b *builder) settleClasses() error {
	if b.Causal || !b.choosesOneClass() {
		return nil
	}
	switch own := b.model.Classes(); {
	case b.table.Classes != nil:
		b.Classes = b.table.Classes
	case b.table.Learnt != nil:
		b.Classes = b.table.Learnt
	case own != nil && (b.Use == Evaluation || b.Use == Prediction || b.labels.areAmong(own)):
		b.Classes = own
	case b.labels.stored != nil:
		b.Classes = b.labels.stored
	case b.classOf != nil:
		if err := b.labels.checkClasses(b.Len()); err != nil {
			return err
		}
		b.Classes = slices.SortedFunc(slices.Values(b.labels.names), compareLabels)
	}
	if b.classOf == nil {
		return nil
	} else if len(b.classOf) < b.Len() {
		return fmt.Errorf("only %d of the %d samples have a label; give each one, or name its column with %v", len(b.classOf), b.Len(), option.Label)
	}
	numbers, err := b.labels.numberBy(b.Classes)
	if err != nil {
		return err
	}
	for i, label := range b.classOf {
		b.classOf[i] = numbers[label]
	}
	if b.Use != Evaluation {
		b.warn("the classes, from 0, are %s", show.FirstNames(b.Classes, classesShown))
	}
	return nil
}

// compareLabels puts numbers in the order of their values, and before words.
func compareLabels(a, b string) int {
	m, errA := strconv.Atoi(a)
	n, errB := strconv.Atoi(b)
	switch {
	case errA == nil && errB == nil:
		return cmp.Or(cmp.Compare(m, n), cmp.Compare(a, b))
	case errA == nil:
		return -1
	case errB == nil:
		return 1
	}
	return cmp.Compare(a, b)
}

// checkClasses refuses labels that are unlikely to be the classes that were meant.
func (l *labelSet) checkClasses(samples int) error {
	const fewClasses = 20
	list := fmt.Sprintf("list the classes with %v", option.Classes)
	folded := map[string]string{}
	for i, name := range l.names {
		if isFraction(name) {
			return fmt.Errorf("%s: the label %.40q is a quantity, and a classifier learns classes; give each row a class, or %s", l.places[i], name, list)
		} else if other, ok := folded[strings.ToLower(name)]; ok {
			return fmt.Errorf("%s: the labels %.40q and %.40q differ only in case; spell them alike, or if they are two, %s", l.places[i], other, name, list)
		}
		folded[strings.ToLower(name)] = name
	}
	switch n := len(l.names); {
	case n == 1:
		return fmt.Errorf("every label is %.40q, and a classifier needs two classes; add samples of another, or %s", l.names[0], list)
	case n > fewClasses && 2*n > samples:
		return fmt.Errorf("%d samples have %d different labels, such as %s; name the right column with %v, or %s", samples, n, show.Names(l.names[:2]), option.Label, list)
	}
	return nil
}

// nameOf is what the file calls a label: its stored name, if it is the number of one.
func (l *labelSet) nameOf(label string) string {
	if n, err := strconv.Atoi(label); err == nil && 0 <= n && n < len(l.stored) {
		return canonical(l.stored[n])
	}
	return label
}

func indexOf(classes []string) map[string]int32 {
	index := make(map[string]int32, len(classes))
	for i, name := range classes {
		index[canonical(name)] = int32(i)
	}
	return index
}

func (l *labelSet) areAmong(classes []string) bool {
	index := indexOf(classes)
	return l.names != nil && !slices.ContainsFunc(l.names, func(label string) bool {
		_, ok := index[l.nameOf(label)]
		return !ok
	})
}

// numberBy gives each label its class. Where the classes are words, a label may also be the number of one.
func (l *labelSet) numberBy(classes []string) ([]int32, error) {
	index, byStoredName := indexOf(classes), l.areAmong(classes)
	if len(index) < len(classes) {
		return nil, fmt.Errorf("two of the classes %s have the same name; list them with %v, each once", show.FirstNames(classes, classesShown), option.Classes)
	}
	if !slices.ContainsFunc(classes, func(name string) bool { _, err := strconv.Atoi(name); return err == nil }) {
		for i := range classes {
			index[strconv.Itoa(i)] = int32(i)
		}
	}
	numbers := make([]int32, len(l.names))
	for i, label := range l.names {
		if byStoredName {
			label = l.nameOf(label)
		}
		var ok bool
		if numbers[i], ok = index[label]; !ok {
			return nil, fmt.Errorf("%s: the label %.40q is none of the classes %s; correct it, or list the classes in order with %v",
				l.places[i], label, show.FirstNames(classes, classesShown), option.Classes)
		}
	}
	return numbers, nil
}

// Labelled reports whether each sample has a class.
func (c *Corpus) Labelled() bool { return c.classOf != nil }

// Class is that of a labelled sample.
func (c *Corpus) Class(sample int32) int32 { return c.classOf[sample] }
