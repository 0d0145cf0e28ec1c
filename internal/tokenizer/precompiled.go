package tokenizer

import (
	"encoding/binary"
	"errors"
	"strings"
	"unicode/utf8"

	"github.com/rivo/uniseg"
)

// A charsMap is SentencePiece's compiled table of replacements: a double-array trie in the format of darts-clone,
// whose values are offsets of strings that end in a zero.
type charsMap struct {
	units        []uint32
	replacements string
}

func precompiled(data []byte) (normalizer, error) {
	if len(data) < 8 || uint64(binary.LittleEndian.Uint32(data)) > uint64(len(data)-4) {
		return nil, errors.New("its precompiled_charsmap is cut short")
	}
	size, data := binary.LittleEndian.Uint32(data), data[4:]
	m := charsMap{make([]uint32, size/4), string(data[size:])}
	_, err := binary.Decode(data, binary.LittleEndian, m.units)
	return m.normalize, err
}

// normalize does as the tokenizers library does, which is not quite as SentencePiece does: it replaces a short grapheme whole,
// and any other a character at a time.
func (m charsMap) normalize(p piece) piece {
	r := rewrite{input: p}
	replaced := func(start, size int) bool {
		text, ok := m.lookup(p.text[start : start+size])
		if ok {
			r.replace(start, start+size, text)
		}
		return ok
	}
	for start, state := 0, -1; start < len(p.text); {
		var grapheme string
		grapheme, _, _, state = uniseg.FirstGraphemeClusterInString(p.text[start:], state)
		end := start + len(grapheme)
		if len(grapheme) < 6 && replaced(start, len(grapheme)) {
			start = end
		}
		for start < end {
			_, size := utf8.DecodeRuneInString(p.text[start:])
			replaced(start, size)
			start += size
		}
	}
	return r.result()
}

// lookup returns the replacement for the shortest key that a text starts with.
func (m charsMap) lookup(text string) (string, bool) {
	const isValue, hasValue = 1 << 31, 1 << 8
	unit := func(i uint32) uint32 {
		if uint64(i) >= uint64(len(m.units)) {
			return isValue
		}
		return m.units[i]
	}
	children := func(node uint32) uint32 { return node ^ unit(node)>>10<<(unit(node)&(1<<9)>>6) }
	node := uint32(0)
	for i := 0; i < len(text) && text[i] != 0; i++ {
		node = children(node) ^ uint32(text[i])
		if unit(node)&(isValue|0xFF) != uint32(text[i]) {
			break
		}
		if unit(node)&hasValue != 0 {
			offset := min(int(unit(children(node))&^isValue), len(m.replacements))
			replacement, _, _ := strings.Cut(m.replacements[offset:], "\x00")
			return replacement, true
		}
	}
	return "", false
}
