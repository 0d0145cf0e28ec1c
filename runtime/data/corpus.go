package data

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/corpus"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/textfile"
	"github.com/dscc-dev/dscc/ir"
)

// This file feeds a model from text that its own tokenizer reads. Package corpus makes the rows.

// TextOptions says how text becomes samples. With a Model, a file of JSON Lines, JSON, Parquet, CSV or plain text goes
// through that model's tokenizer. docs/text.md describes the fields.
type TextOptions = corpus.Options

// The values of TextOptions.Use, TrainOn and HoldOut.
const (
	Training   = corpus.Training
	Evaluation = corpus.Evaluation
	Prediction = corpus.Prediction
	Inspection = corpus.Inspection

	Assistant = corpus.Assistant
	AllTokens = corpus.All

	AFew = corpus.AFew
)

// tokenized is some rows of a corpus; or its files, until those have been read.
type tokenized struct {
	files  []corpus.File
	corpus *corpus.Corpus
	rows   *corpus.Rows
}

const parquetMagic = "PAR1\x15"

func isParquet(file []byte) bool { return bytes.HasPrefix(file, []byte(parquetMagic)) }

func (s *Source) sniffText(path string, file []byte, extension string) (content, error) {
	head, _ := io.ReadAll(io.LimitReader(textfile.NewReader(&sheddingReader{file: file}), sniffBytes)) // decoding does not fail
	f := corpus.File{Name: path, Bytes: file}
	switch format := s.options.Format; {
	case isParquet(file):
		f.Format = corpus.Parquet
	case !isText(head):
		return nil, fmt.Errorf("this is neither text nor an intact file of tensors; save it as JSON Lines in UTF-8, or if it holds tokens, add %v uint16 or uint32", option.DataFormat)
	case format == Text:
	case format == CSV || extension == ".csv" || extension == ".tsv":
		f.Format = corpus.CSV
	case slices.Contains(jsonExtensions, extension) || isJSON(head):
		f.Format = corpus.JSON
	case isTable(head):
		return nil, fmt.Errorf("this looks like a table; add %v csv, or to train on the whole of it as one text, add %[1]v text", option.DataFormat)
	}
	return &tokenized{files: []corpus.File{f}}, nil
}

// read tokenizes the files, and lets go of them, so that they may change while a model trains.
func (s *Source) read(t *tokenized) (err error) {
	o := s.options
	if o.Columns != nil || o.Ignore != nil || o.IgnoreRows != nil {
		return fmt.Errorf("%v, %v and %v are for a table of numbers; leave them out, and name the text with %v",
			option.Columns, option.IgnoreColumn, option.IgnoreRow, option.TextColumn.Taking("COLUMN"))
	}
	table := corpus.Table{Header: o.Header, Labels: o.Labels, Classes: o.Classes, Learnt: o.Like.Classes}
	if t.corpus, err = corpus.Read(t.files, o.Text, table, s.warn); err != nil {
		return badinput.Errorf("%s: %w", s.path, err)
	}
	for _, file := range s.files {
		err = errors.Join(err, file.Close())
	}
	s.scratch, s.files, t.files, t.rows = append(s.scratch, t.corpus), nil, nil, t.corpus.Rows
	return err
}

// checkNoText is for data that has no use for the options of text.
func (s *Source) checkNoText() error {
	switch o := s.options.Text; {
	case o.HoldOut > 0:
		return fmt.Errorf("%v divides only text that a tokenizer reads; save the held-out samples apart, and give them with %v", option.EvalSplit, option.EvalData.Taking("FILE"))
	case o.Columns != nil || o.TrainOn != "" || o.MaxLength != 0 || o.Packing:
		s.warn("no tokenizer reads this, so %v, %v, %v and %v do not apply to it", option.TextColumn, option.TrainOn, option.MaxLength, option.Packing)
	}
	return nil
}

// HeldOut returns the samples that TextOptions.HoldOut kept out of s, or nil. They are valid until s is closed.
func (s *Source) HeldOut() *Source {
	t, ok := s.content.(*tokenized)
	if !ok || t.corpus.HeldOut == nil {
		return nil
	}
	return &Source{path: "the held-out part of " + s.path, content: &tokenized{corpus: t.corpus, rows: t.corpus.HeldOut}}
}

// Lengths is nil unless s is tokenized text. It then gives the few sequence lengths that leave the least padding, from the
// shortest. The last is that of [Source.Shapes].
func (s *Source) Lengths() []int {
	if t, ok := s.content.(*tokenized); ok {
		return slices.Clone(t.rows.Lengths())
	}
	return nil
}

// Sample is a text as a model gets it, before padding and packing.
type Sample struct {
	InputIDs     []int32 `json:"input_ids"`
	TokenTypeIDs []int32 `json:"token_type_ids,omitempty"` // of a pair
	Labels       any     `json:"labels,omitempty"`         // a []int32 with one for each token, an int32 that is a class, or nil
}

// Samples gives those of tokenized text, row by row. Other data has none.
func (s *Source) Samples() iter.Seq[Sample] {
	return func(yield func(Sample) bool) {
		t, ok := s.content.(*tokenized)
		for row := 0; ok && row < t.rows.Len(); row++ {
			for _, i := range t.rows.Row(row) {
				if !yield(t.sample(i)) {
					return
				}
			}
		}
	}
}

func (t *tokenized) sample(i int32) (s Sample) {
	var labels []int32
	for _, token := range t.corpus.Sample(i) {
		s.InputIDs, labels = append(s.InputIDs, token.ID()), append(labels, labelOf(token))
		if t.corpus.Paired {
			s.TokenTypeIDs = append(s.TokenTypeIDs, token.Type())
		}
	}
	if t.corpus.Causal {
		s.Labels = labels
	} else if t.corpus.Labelled() {
		s.Labels = t.corpus.Class(i)
	}
	return s
}

func labelOf(token corpus.Token) int32 {
	if token.Counts() {
		return token.ID()
	}
	return ir.IgnoreLabel
}

// shapes has only the inputs that the rows need. Causal attention never sees the padding on the right, and is faster with no mask.
func (t *tokenized) shapes() map[string]ir.Shape {
	c, shapes := t.corpus, map[string]ir.Shape{}
	for name, needed := range map[string]bool{hf.InputIDs: true, hf.AttentionMask: c.Masked, hf.PositionIDs: t.rows.Packed(), hf.TokenTypeIDs: c.Paired} {
		if needed {
			shapes[name] = ir.Shape{t.rows.Len(), t.rows.FullLength()}
		}
	}
	if c.Labelled() {
		shapes[labelsInput] = ir.Shape{t.rows.Len()}
	}
	return shapes
}

func (t *tokenized) feeds(inputs []program.Tensor) (feeds []feed, _ []string, _ error) {
	switch masked := hasInput(inputs, hf.AttentionMask); {
	case t.rows.Packed() && (masked && !t.corpus.Masked || !hasInput(inputs, hf.PositionIDs)):
		return nil, nil, fmt.Errorf("this model would let packed samples see each other; compile a Hugging Face model with %v, or leave that out", option.Packing)
	case t.corpus.Masked && !masked:
		return nil, nil, fmt.Errorf("the model would see the padding, since it takes no %q; compile it with this data", hf.AttentionMask)
	}
	longest := 0
	for row := range t.rows.Len() {
		longest = max(longest, t.rows.Length(row))
	}
	for _, in := range inputs {
		write, err := t.writerFor(in, longest)
		if err != nil {
			return nil, nil, err
		}
		feeds = append(feeds, feed{in: in, write: write})
	}
	return feeds, nil, nil
}

// writerFor returns the function that writes an input's part of a row.
func (t *tokenized) writerFor(in program.Tensor, longest int) (func(out ir.Tensor, row int), error) {
	c := t.corpus
	if isLabels(in) && c.Labelled() && in.DType.IsInt() && in.Shape[1:].Size() == 1 {
		if in.Limit != len(c.Classes) {
			return nil, fmt.Errorf("there are %d classes, and the model has %d; list them all in order with %v", len(c.Classes), in.Limit, option.Classes)
		}
		return func(out ir.Tensor, row int) { out.SetInt(0, int64(c.Class(t.rows.Row(row)[0]))) }, nil
	}
	var value func(token corpus.Token, position int) int32
	var padding, largest int32
	switch {
	case isLabels(in) && c.Causal:
		value, padding, largest = nextToken, ir.IgnoreLabel, c.MaxID
	case in.Name == hf.InputIDs:
		value, padding, largest = func(token corpus.Token, _ int) int32 { return token.ID() }, c.Pad, max(c.MaxID, c.Pad)
	case in.Name == hf.AttentionMask:
		value = func(corpus.Token, int) int32 { return 1 }
	case in.Name == hf.PositionIDs:
		value, largest = func(_ corpus.Token, position int) int32 { return int32(position) }, int32(longest-1)
	case in.Name == hf.TokenTypeIDs:
		if value = func(token corpus.Token, _ int) int32 { return token.Type() }; c.Paired {
			largest = 1
		}
	}
	switch {
	case value == nil || in.Rank() != 2 || in.DType.IsFloat():
		return nil, fmt.Errorf("text cannot feed the input %s; leave out %v, or save the tensors as safetensors", needs([]program.Tensor{in}), option.Loss)
	case in.Shape[1] < longest:
		return nil, fmt.Errorf("a row has %d tokens, and the model is compiled for %d; add %v %[2]d", longest, in.Shape[1], option.MaxLength)
	case largest >= int32(cmp.Or(in.Limit, int(largest)+1)):
		return nil, fmt.Errorf("the tokenizer gives %d, but input %q takes 0 to %d; use the model's own tokenizer", largest, in.Name, in.Limit-1)
	}
	return func(out ir.Tensor, row int) {
		i, n := 0, len(out.Data)/out.DType.Size()
		for _, sample := range t.rows.Row(row) {
			for position, token := range c.Sample(sample) {
				if i < n {
					out.SetInt(i, int64(value(token, position)))
					i++
				}
			}
		}
		for ; i < n; i++ {
			out.SetInt(i, int64(padding))
		}
	}, nil
}

// nextToken gives a sample's first token no label, since the sample that is packed before it would predict that.
func nextToken(token corpus.Token, position int) int32 {
	if position == 0 {
		return ir.IgnoreLabel
	}
	return labelOf(token)
}

// Samples counts those in the first so many rows. It is that number unless they are packed.
func (s *Set) Samples(rows int) int {
	if s.rows == nil {
		return rows
	}
	return s.rows.SamplesBefore(rows)
}

// Tokens counts the tokens of a step, on all ranks and without padding. It is 0 unless the data is tokenized text.
func (l *Loader) Tokens(step int) (tokens int) {
	for i := 0; l.set.rows != nil && i < l.size(step); i++ {
		tokens += l.set.rows.Length(l.sample(step, i))
	}
	return tokens
}
