// Package data feeds a program from files: safetensors, NumPy arrays, token files, text and CSV; and through a
// Hugging Face model's tokenizer, chats and texts in JSON Lines, JSON, Parquet and CSV.
//
// [Open] gives a [Source], and [Source.Loader] gives an engine its share of the samples. On the way the source is
// bound to the program's inputs, which checks every value once and gives a [Set].
package data

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"reflect"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/corpus"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// Options settles what a file leaves open. The zero value suits most files.
type Options struct {
	Format Format            // "" goes by the file's content and name
	Names  map[string]string // for an input, the tensor that feeds it, if that has another name
	Labels []string          // the tensor of labels; or a table's columns of them, by name, by number from 1, or as "last"

	// These are for tables.
	Header      int         // the line that names the columns, or NoHeader; 0 goes by the first rows
	Columns     []string    // those that feed the model, in order; by default all but the labels
	ColumnOrder ColumnOrder // without Columns; "" goes by the names, and refuses where they do not settle it
	Ignore      []string    // columns that do not feed the model
	IgnoreRows  []string    // a row is no sample if one of its cells is among these
	Classes     []string    // what the labels call class 0, class 1 and so on; by default, their names in order
	Decimal     byte        // '.' or ','; 0 goes by the numbers
	Like        Layout      // that of an earlier table, which gives the defaults of Columns and Classes
	Untrained   bool        // the model has learnt no order of columns yet, so they may be sorted by name

	Text TextOptions // these are for text that a tokenizer reads, and so are Labels, Header, Classes and Like

	Warn func(message string) // hears how a file was understood, where it does not say; may be nil
}

// Source is an open data set.
type Source struct {
	path    string
	options Options
	content content

	mu      sync.Mutex
	paths   []string // of files
	files   []*mapfile.File
	scratch []io.Closer // what was unpacked or tokenized from them
	said    []string

	sharing sync.Mutex
	bound   []program.Tensor // the inputs of the last engine that took a loader
	set     *Set             // and its samples
}

// content is what one kind of file holds.
type content interface {
	shapes() map[string]ir.Shape
	// feeds finds the data for each input, and names what is left over.
	feeds(inputs []program.Tensor) (feeds []feed, unused []string, err error)
}

// Open is [OpenWith] with no options.
func Open(path string) (*Source, error) { return OpenWith(path, Options{}) }

// OpenWith maps a data file, a folder of .npy files, or the token files that a pattern with * matches.
func OpenWith(path string, o Options) (*Source, error) {
	s := &Source{path: path, options: o}
	content, err := s.open()
	if err == nil {
		s.content = content
		err = s.checkOptions()
	}
	if t, ok := content.(*tokenized); ok && err == nil {
		err = s.read(t)
	}
	if err != nil {
		if !errors.Is(err, badinput.Err) {
			err = badinput.Errorf("%s: %w", path, err)
		}
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Source) checkOptions() error {
	_, isTable := s.content.(*table)
	_, isNamed := s.content.(*named)
	_, isTokenized := s.content.(*tokenized)
	if !isTokenized {
		if err := s.checkNoText(); err != nil {
			return err
		}
	}
	switch o := s.options; {
	case !isNamed && len(o.Names) > 0:
		return fmt.Errorf("%v chooses among named tensors, and this file has none; leave it out", option.Input)
	case isTokenized:
	case !isNamed && !isTable && len(o.Labels) > 0:
		return fmt.Errorf("%v names a tensor or a column, and this file has neither; leave it out, or if this is a table, add %v csv",
			option.Label, option.DataFormat)
	case isTable:
	case o.Like.Sorted && o.ColumnOrder != InFile:
		return fmt.Errorf("this is not a table, and the model learnt the columns of one in the order of their names, %s; "+
			"use a table, or if the data is in that order, add %v file",
			show.Names(o.Like.Columns), option.ColumnOrder)
	case o.Columns != nil || o.Ignore != nil || o.IgnoreRows != nil || o.Classes != nil:
		s.warn("this is not a table, so %v, %v, %v and %v do not apply to it", option.Columns, option.IgnoreColumn, option.IgnoreRow, option.Classes)
	}
	return nil
}

func (s *Source) mapFile(path string) ([]byte, error) {
	file, err := mapfile.Open(path)
	if err != nil {
		return nil, err
	}
	s.paths, s.files = append(s.paths, path), append(s.files, file)
	return file.Bytes, nil
}

// warn says each thing once, however often s is bound.
func (s *Source) warn(format string, args ...any) {
	if message := fmt.Sprintf(format, args...); s.options.Warn != nil && !slices.Contains(s.said, message) {
		s.said = append(s.said, message)
		s.options.Warn(s.path + ": " + message)
	}
}

// Name is the path that s was opened with.
func (s *Source) Name() string { return s.path }

// Files lists every file that s reads: the one it was opened with, the arrays of a folder, or the shards of a pattern.
func (s *Source) Files() []string { return slices.Clone(s.paths) }

// Close releases the files. No [Set] or [Loader] made from s may be used after it.
func (s *Source) Close() (err error) {
	for _, file := range s.files {
		err = errors.Join(err, file.Close())
	}
	for _, file := range s.scratch {
		err = errors.Join(err, file.Close())
	}
	if t, ok := s.content.(*table); ok {
		err = errors.Join(err, t.close())
	}
	return err
}

// Digest tells one data set from another, whatever their paths. It reads every file, at the speed of memory.
// Checkpoints store it, so it must not change from one release to the next.
func (s *Source) Digest() string {
	if t, ok := s.content.(*tokenized); ok {
		return t.rows.Digest()
	}
	t, isTable := s.content.(*table)
	size, sum, castagnoli := 0, uint32(0), crc32.MakeTable(crc32.Castagnoli)
	for _, file := range s.files {
		for part := range slices.Chunk(file.Bytes, window) {
			size, sum = size+len(part), crc32.Update(sum, castagnoli, part)
			if isTable { // training reads its cells, and not its text
				mapfile.Shed(part)
			}
		}
	}
	digest := fmt.Sprintf("%d bytes with checksum %08x", size, sum)
	if isTable && t.order.moved { // the same bytes in the file's order are other data
		digest += ", with its columns in the order of their names"
	}
	return digest
}

// Unnamed is the key in [Source.Shapes] of data that has no name. It feeds the model's first input.
const Unnamed = ""

// Shapes gives the shape of each tensor. Its first axis counts samples, or the tokens of a stream.
func (s *Source) Shapes() map[string]ir.Shape { return s.content.shapes() }

// Layout is how a table was fed to a model. Either list is nil if the table has no such names.
type Layout struct {
	Columns []string `json:"columns"`
	Classes []string `json:"classes"`
	Sorted  bool     `json:"sorted,omitempty"` // the columns have the order of their names, which no other data is likely to have
	Date    string   `json:"date,omitempty"`   // that a chat template wrote into the samples; see TextOptions.Today
}

// Layout is zero unless s is a table, the text of a classifier, or chats that have a date.
func (s *Source) Layout() (layout Layout) {
	if t, ok := s.content.(*tokenized); ok {
		layout.Classes, layout.Date = t.corpus.Classes, t.corpus.Date
	}
	if t, ok := s.content.(*table); ok {
		layout.Classes = t.classes
		names := t.names(t.features)
		if t.header != nil && len(slices.Compact(slices.Sorted(slices.Values(names)))) == len(names) {
			layout.Columns, layout.Sorted = names, t.order.sorted
		}
	}
	return layout
}

// Bind finds the data for each input, and checks that all of it can be fed to that input.
func (s *Source) Bind(inputs []program.Tensor) (*Set, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	set, err := s.bind(inputs)
	if err != nil {
		return nil, badinput.Errorf("%s: %w", s.path, err)
	}
	return set, nil
}

// shared is [Source.Bind], once for all the ranks that have the same inputs.
func (s *Source) shared(inputs []program.Tensor) (_ *Set, err error) {
	inputs = slices.Clone(inputs)
	for i := range inputs {
		inputs[i].Offset = 0 // each stage of a pipeline has its own
	}
	s.sharing.Lock()
	defer s.sharing.Unlock()
	if s.set == nil || !reflect.DeepEqual(inputs, s.bound) {
		s.set, err = s.Bind(inputs)
		s.bound = inputs
	}
	return s.set, err
}

// BindWithoutLabels is [Source.Bind] for predicting. An input that only the loss reads gets zeros.
func (s *Source) BindWithoutLabels(inputs []program.Tensor) (*Set, error) {
	set, err := s.Bind(slices.DeleteFunc(slices.Clone(inputs), func(in program.Tensor) bool { return in.LossOnly }))
	for i, in := range inputs {
		if err == nil && in.LossOnly {
			set.feeds = slices.Insert(set.feeds, i, constantFeed(in, func(int) int { return 0 }))
		}
	}
	return set, err
}

func (s *Source) bind(inputs []program.Tensor) (*Set, error) {
	if len(inputs) == 0 {
		return nil, errors.New("the model has no input to feed; give it one")
	}
	for _, in := range inputs {
		if in.Rank() == 0 {
			return nil, fmt.Errorf("the model's input %q is a scalar; give it a first axis that counts samples", in.Name)
		}
	}
	feeds, unused, err := s.content.feeds(inputs)
	if err != nil {
		return nil, err
	}
	if t, ok := s.content.(*tokenized); ok {
		return &Set{path: s.path, samples: t.rows.Len(), feeds: feeds, rows: t.rows}, nil
	}
	// Values are read only once every shape is known to be right.
	stored := slices.DeleteFunc(slices.Clone(feeds), func(f feed) bool { return f.constant })
	for _, f := range stored {
		if err := f.checkShape(); err != nil {
			return nil, err
		}
		if first := stored[0]; f.data.shape[0] != first.data.shape[0] {
			return nil, fmt.Errorf("%s has %d samples, but %s has %d; every tensor needs one row for each sample",
				f.name, f.data.shape[0], first.name, first.data.shape[0])
		}
	}
	for _, f := range stored {
		if err := f.checkValues(); err != nil {
			return nil, err
		}
		if f.data.kind == unsigned && f.data.size == 1 && f.in.DType.IsFloat() && !isLabels(f.in) && !f.data.allBelow(2) {
			s.warn("%s is bytes, which input %q gets as they are, from 0 to 255", f.name, f.in.Name)
		}
	}
	return &Set{path: s.path, samples: stored[0].data.shape[0], feeds: feeds, unused: unused}, nil
}

// Set is samples that are known to fit a program's inputs. Ranks may share one.
type Set struct {
	path    string
	samples int
	feeds   []feed
	unused  []string
	rows    *corpus.Rows // if the data is tokenized text
}

// Name is that of the source.
func (s *Set) Name() string { return s.path }

// Len is the number of samples. A row of packed ones counts once.
func (s *Set) Len() int { return s.samples }

// Unused names the tensors of the file that no input reads, which the user should hear of.
func (s *Set) Unused() []string { return s.unused }
