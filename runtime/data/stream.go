package data

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// stream is tokens, end to end.
type stream struct {
	*array
	text    bool // the tokens are its bytes
	guessed bool // and the user did not ask for that
}

func newStream(file []byte, width int) (content, error) {
	if len(file)%width != 0 {
		return nil, fmt.Errorf("%d bytes are no whole number of uint%d tokens; the file may be cut short", len(file), 8*width)
	}
	return stream{array: newArray(element{kind: unsigned, size: width}, ir.Shape{len(file) / width}, file)}, nil
}

// llm.c begins a file with 256 int32s: a magic number that gives the width, a version, and the number of tokens.
const tokenHeaderBytes = 1024

var tokenWidths = map[uint32]int{20240520: 2, 20240801: 4}

func hasTokenHeader(file []byte) bool { return len(file) >= 12 && tokenWidths[le.Uint32(file)] > 0 }

func readTokenHeader(file []byte) (content, error) {
	width, tokens := tokenWidths[le.Uint32(file)], int(le.Uint32(file[8:]))
	if need := tokenHeaderBytes + tokens*width; len(file) != need {
		return nil, fmt.Errorf("its header promises %d uint%d tokens, which makes %d bytes, and the file has %d; copy or write it again", tokens, 8*width, need, len(file))
	}
	return newStream(file[tokenHeaderBytes:], width)
}

// tokenWidth tells how many bytes a token has in a file with no header. No vocabulary passes 2²⁰, so the
// high half of a wider token is tiny, and is zero unless the low halves are large.
func tokenWidth(file []byte) int {
	var largest [4]uint16 // of every fourth uint16
	for i := range min(len(file), 1<<20) / 2 {
		largest[i%4] = max(largest[i%4], le.Uint16(file[2*i:]))
	}
	switch low, high := max(largest[0], largest[2]), max(largest[1], largest[3]); {
	case len(file)%4 != 0 || high >= 16 || high > 0 && low < 1<<8:
		return 2
	case len(file)%8 == 0 && largest[2] == 0 && largest[3] == 0:
		return 8
	}
	return 4
}

// openShards joins the streams, or the texts, that a pattern matches, in the order of their names.
func (s *Source) openShards() (content, error) {
	paths, err := filepath.Glob(s.path)
	if err != nil || len(paths) == 0 {
		return nil, errors.New("no file matches this pattern; check the path")
	}
	var all stream
	var corpus tokenized
	for _, path := range paths {
		file, err := s.mapFile(path)
		if err != nil {
			return nil, err
		}
		shard, err := s.parse(path, file)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if l, ok := shard.(lone); ok && l.isStream() {
			shard = stream{array: l.array}
		}
		if t, ok := shard.(*tokenized); ok {
			corpus.files = append(corpus.files, t.files...)
			continue
		}
		switch tokens, ok := shard.(stream); {
		case !ok:
			s.content = shard // for Close
			return nil, fmt.Errorf("%s is neither tokens nor text, and only those can be joined; name one file", path)
		case all.array == nil:
			all = tokens
		case tokens.text != all.text:
			return nil, fmt.Errorf("only one of %s and %s is text; use files of one kind", paths[0], path)
		case tokens.element != all.element:
			return nil, fmt.Errorf("%s holds %v, and %s holds %v; use files of one kind", paths[0], all.element, path, tokens.element)
		default:
			all.append(tokens.array)
		}
	}
	if corpus.files == nil {
		return all, nil
	} else if all.array != nil {
		return nil, fmt.Errorf("%s is text, and another of the files is tokens; use files of one kind", corpus.files[0].Name)
	}
	return &corpus, nil
}

func (t stream) shapes() map[string]ir.Shape { return map[string]ir.Shape{Unnamed: t.shape} }

// feeds cuts the tokens into samples that do not overlap, and drops the few left over.
func (t stream) feeds(inputs []program.Tensor) ([]feed, []string, error) {
	f, unit := feed{name: "the " + t.element.String() + " tokens"}, "tokens"
	if t.text {
		f.name, unit = "the text", "bytes"
	}
	feeds, ok := feedOne(inputs, f)
	for _, f := range feeds {
		ok = ok && f.in.Rank() == 2 && f.in.Shape[1] > 0 && (f.constant || f.in.DType.IsInt())
	}
	if !ok {
		return nil, nil, fmt.Errorf("%s can feed only a language model with one input of token ids, and this one needs %s; "+
			"use %v causal_lm if the labels are the next tokens, add %v csv if this is a table, or save those tensors as safetensors",
			f.name, needs(inputs), option.Loss, option.DataFormat)
	}
	if t.guessed {
		if err := checkByteLevel(feeds); err != nil {
			return nil, nil, err
		}
	}
	length := feeds[0].in.Shape[1]
	if t.shape[0] < length {
		return nil, nil, fmt.Errorf("the data has %d %s, and one sample takes %d; use more data, or a shorter sequence", t.shape[0], unit, length)
	}
	for i := range feeds {
		if f := &feeds[i]; !f.constant {
			if f.data = t.reshaped(t.shape[0]/length, length); t.text && len(t.parts) == 1 {
				f.locate = func(i int) string {
					return fmt.Sprintf("a byte of line %d (sample %d, position %d)", 1+bytes.Count(t.parts[0][:i], []byte{'\n'}), i/length, i%length)
				}
				f.advice = ": text is read as bytes, which need 256"
			}
		}
	}
	return feeds, nil, nil
}

// implied gives the inputs that Hugging Face's models have beside the tokens, for samples with no padding.
var implied = map[string]func(position int) int{
	maskInput:        func(int) int { return 1 },
	"token_type_ids": func(int) int { return 0 },
	"position_ids":   func(position int) int { return position },
}

// impliesMask reports whether a mask was made up. That is right for a stream, but rows of tokens may be padded.
func impliesMask(feeds []feed) bool {
	return slices.ContainsFunc(feeds, func(f feed) bool { return f.constant && f.in.Name == maskInput })
}

// feedOne gives f to the one input that needs data of its own, and to those that default to it.
func feedOne(inputs []program.Tensor, f feed) (feeds []feed, ok bool) {
	own := slices.IndexFunc(inputs, func(in program.Tensor) bool { return in.Default == "" && implied[in.Name] == nil })
	for _, in := range inputs {
		switch main := inputs[max(own, 0)]; {
		case in.Name == main.Name || in.Default == main.Name:
			f.in = in
			feeds = append(feeds, f)
		case implied[in.Name] != nil && in.Shape.Equal(main.Shape):
			feeds = append(feeds, constantFeed(in, implied[in.Name]))
		default:
			return nil, false
		}
	}
	return feeds, true
}
