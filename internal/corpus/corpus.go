// Package corpus turns text, chats and labelled sentences into the rows of tokens that a Hugging Face model takes.
//
// [Read] streams the records of some files, tokenizes them on all cores, and spills the samples to a temporary file.
// A row is one sample, or several that are packed together. docs/text.md is the manual.
package corpus

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

// Options says how text becomes samples.
type Options struct {
	Model     string   // the folder of the Hugging Face model whose tokenizer reads the text
	Use       Use      // what the samples are for
	Columns   []string // of the text: one; or two, for a classifier's pair or a prompt and its completion
	TrainOn   TrainOn  // "" is Assistant
	MaxLength int      // the most tokens in a sample; by default the model's limit, and at most 1,024 for a decoder
	Packing   bool     // put several samples in a row
	HoldOut   float64  // the share of the samples to keep out of training, or AFew
	Today     string   // the date for a chat template that asks, as 2006-01-02; by default the clock's

	Progress func(done, total int) // hears how many bytes have been read; may be nil
}

// Use is what samples are read for.
type Use int

// The uses.
const (
	Training   Use = iota
	Evaluation     // the labels must be of the classes that the model has, and the rows are sorted by length
	Prediction     // no labels are read, and every record is a sample
	Inspection     // as Training, but an encoder's text need not have labels
)

// TrainOn says which tokens of a chat, or of a prompt and its completion, count towards the loss.
type TrainOn string

// The choices.
const (
	Assistant TrainOn = "assistant"
	All       TrainOn = "all"
)

// Table is the options that text shares with a table of numbers.
type Table struct {
	Header  int      // the line that names a CSV file's columns, or NoHeader; 0 for the first
	Labels  []string // the column of labels
	Classes []string // as the user lists them
	Learnt  []string // the classes of the weights to start from, or of the training data
}

// Corpus is tokenized text.
type Corpus struct {
	Rows    *Rows
	HeldOut *Rows    // nil if nothing is held out
	Classes []string // nil unless the model classifies samples
	Date    string   // what the chat template was told, or "" if it does not ask

	Causal bool  // each sample's labels are its own tokens; otherwise it has a class, or none
	Masked bool  // the model must be told where the padding is
	Paired bool  // some tokens have type 1
	Pad    int32 // the token that fills out a row
	MaxID  int32

	store
	limit   int     // of a sample's length
	classOf []int32 // for each sample, if they have labels
}

// Read tokenizes some files. It does not use their bytes once it has returned. warn hears what became of the samples.
func Read(files []File, o Options, t Table, warn func(format string, args ...any)) (_ *Corpus, err error) {
	b := &builder{Corpus: new(Corpus), Options: o, table: t, warn: warn}
	if err := b.prepare(); err != nil {
		return nil, err
	}
	if err := b.create(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, b.Close())
		}
	}()
	for _, f := range files {
		b.totalBytes += len(f.Bytes)
	}
	for _, f := range files {
		b.file = &reader{File: f}
		if b.prefix = ""; len(files) > 1 {
			b.prefix = f.Name + ", "
		}
		if err := mapfile.WatchBytes(f.Bytes).Read(b.readFile); err != nil {
			return nil, fmt.Errorf("%s%w", b.prefix, err)
		}
		b.doneBytes += len(f.Bytes)
	}
	if err := b.finish(); err != nil {
		return nil, err
	}
	return b.Corpus, nil
}

// builder is a corpus while it is being read.
type builder struct {
	*Corpus
	Options
	table Table
	warn  func(format string, args ...any)

	model   *hf.Model
	encoder encoder
	labels  labelSet
	tally   tally

	file                  *reader
	prefix                string // names the file, if there are several
	doneBytes, totalBytes int
}

// encoder turns a record into a sample. It is safe for concurrent use.
type encoder interface {
	reads() columns
	encode(fields) (sample, error)
}

// sample is one record, tokenized.
type sample struct {
	tokens []Token
	label  string // a classifier's, as the file has it
	cut    bool   // it was longer than the limit
	spelt  string // a special token that its text spells out, if any
	place  int
}

const decoderLength = 1024

func (b *builder) prepare() (err error) {
	if b.model, err = hf.Open(b.Model); err != nil {
		return err
	}
	b.Causal = b.model.Task() == hf.CausalLM && b.table.Labels == nil && b.table.Classes == nil && b.table.Learnt == nil
	b.Masked = !b.Causal || b.model.BalancesExperts()
	if b.limit = b.model.MaxLength(); !b.model.IsEncoder() {
		b.limit = min(b.limit, decoderLength)
	}
	b.limit = cmp.Or(b.MaxLength, b.limit)
	if pad, ok := b.model.PadToken(); ok {
		b.Pad = int32(pad)
	}
	if err := b.checkOptions(); err != nil {
		return err
	}
	tok, err := tokenizer.Load(b.Model)
	if err != nil {
		return err
	}
	if b.Causal {
		b.encoder, err = newCausal(tok, b.Options, b.limit)
	} else {
		b.encoder, err = b.newClassifier(tok)
	}
	return err
}

func (b *builder) checkOptions() error {
	switch {
	case b.limit < 1 || b.limit > b.model.MaxLength():
		return fmt.Errorf("%v is %d, and the model takes up to %d tokens; give no more than that", option.MaxLength, b.limit, b.model.MaxLength())
	case len(b.Columns) > 2:
		return fmt.Errorf("%v names %d columns; give one, or two for a pair of texts", option.TextColumn, len(b.Columns))
	case len(b.table.Labels) > 1:
		return fmt.Errorf("a text has one class, and %v names %d columns; give one", option.Label, len(b.table.Labels))
	case b.TrainOn != "" && b.TrainOn != Assistant && b.TrainOn != All:
		return fmt.Errorf("%v is %q; use %s or %s", option.TrainOn, b.TrainOn, Assistant, All)
	case b.TrainOn != "" && !b.Causal:
		return fmt.Errorf("%v is for a model that predicts the next token; leave it out", option.TrainOn)
	case b.Packing && (!b.Causal || b.Use == Prediction):
		return fmt.Errorf("%v is for the loss of a model that predicts the next token; leave it out", option.Packing)
	case b.HoldOut != AFew && !(0 <= b.HoldOut && b.HoldOut < 1):
		return fmt.Errorf("%v is %g; give a share below 1, such as 0.1, or 0 for none", option.EvalSplit, b.HoldOut)
	}
	return nil
}

func (b *builder) readFile() error {
	var rows records
	switch wanted := b.encoder.reads(); b.file.Format {
	case JSON:
		rows = b.file.jsonRecords()
	case CSV:
		rows = b.file.csvRecords(b.table.Header, wanted)
	case Parquet:
		rows = b.file.parquetRecords(wanted)
		b.readClassNames()
	default:
		return b.readPlain()
	}
	return inOrder(batches(rows), b.encodeAll, b.addAll)
}

func (b *builder) encodeAll(batch []record) ([]sample, error) {
	samples := make([]sample, len(batch))
	for i, r := range batch {
		row, err := parseRow(r.json)
		if err == nil {
			samples[i], err = b.encoder.encode(row)
		}
		if samples[i].place = r.place; err != nil {
			return nil, fmt.Errorf("%s: %w", b.file.locate(r.place), err)
		}
	}
	return samples, nil
}

func (b *builder) addAll(samples []sample) error {
	for _, s := range samples {
		if err := b.add(s); err != nil {
			return err
		}
	}
	if b.Progress != nil {
		b.Progress(b.doneBytes+b.file.offset, b.totalBytes)
	}
	return nil
}

// where names a sample's place in the files, for the few samples that a message is about.
func (b *builder) where(s sample) func() string {
	return func() string { return b.prefix + b.file.locate(s.place) }
}

func (b *builder) add(s sample) error {
	where := b.where(s)
	// Nothing predicts a sample's first token.
	dropped := b.Causal && b.Use != Prediction && !slices.ContainsFunc(s.tokens[min(1, len(s.tokens)):], Token.Counts)
	if b.tally.add(s, dropped, where); dropped {
		return nil
	} else if len(s.tokens) == 0 {
		return fmt.Errorf("%s: the text is empty; fill it in, or remove the row", b.file.locate(s.place))
	}
	if s.label != "" {
		b.classOf = append(b.classOf, b.labels.add(s.label, where))
	}
	for _, t := range s.tokens {
		b.MaxID, b.Paired = max(b.MaxID, t.ID()), b.Paired || t.Type() > 0
	}
	return b.write(s.tokens)
}

func (b *builder) finish() error {
	if b.Len() == 0 {
		return b.tally.whyNone(b.limit)
	} else if err := b.seal(); err != nil {
		return err
	}
	if c, ok := b.encoder.(*causal); ok {
		b.Date = c.date
	}
	b.tally.report(b.limit, b.warn)
	if err := b.settleClasses(); err != nil {
		return err
	}
	kept, held, err := split(b.Len(), b.HoldOut)
	if err != nil {
		return err
	}
	if b.Rows = b.newRows(kept, b.Packing, b.Use == Evaluation); held != nil {
		b.HeldOut = b.newRows(held, b.Packing, true)
		b.warn("%s held out to evaluate on, and %d remain; %v 0 trains on all", were(len(held), "sample"), len(kept), option.EvalSplit)
	}
	if b.Packing {
		b.warn("packing fills %.0f%% of %s of %d tokens, and a batch counts those rows", 100*b.Rows.density(), plural(b.Rows.Len(), "row"), b.Rows.FullLength())
	}
	return nil
}
