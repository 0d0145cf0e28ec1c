package corpus

import (
	"bufio"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"os"
	"unsafe"

	"github.com/dscc-dev/dscc/internal/mapfile"
)

// Token is a token's id, with a bit that says whether the loss counts it, and one for its type.
type Token uint32

const (
	counted Token = 1 << 31
	second  Token = 1 << 30
)

// ID is the token's row in the embedding.
func (t Token) ID() int32 { return int32(t &^ (counted | second)) }

// Counts reports whether the token is a label too.
func (t Token) Counts() bool { return t&counted != 0 }

// Type is 1 in the second text of a pair, and otherwise 0.
func (t Token) Type() int32 { return int32(t & second / second) }

// store keeps the samples end to end in a mapped file. That has no name, so it goes with the process however that ends.
type store struct {
	file     *os.File
	writer   *bufio.Writer
	mapped   []byte
	tokens   []Token
	starts   []int // of each sample, and of the end
	checksum uint32
}

const tokenBytes = int(unsafe.Sizeof(Token(0)))

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func noRoom(err error) error {
	if err != nil {
		err = fmt.Errorf("cannot store its tokens: %w; set TMPDIR to a folder with room", err)
	}
	return err
}

func (s *store) create() (err error) {
	if s.file, err = os.CreateTemp("", "dscc-tokens-"); err == nil {
		s.writer, s.starts = bufio.NewWriterSize(s.file, 1<<20), []int{0}
		err = os.Remove(s.file.Name())
	}
	return noRoom(err)
}

func (s *store) write(sample []Token) error {
	if s.Len() == math.MaxInt32 {
		return fmt.Errorf("it is over the limit of %d samples; train on a part of it", math.MaxInt32)
	}
	raw := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(sample))), len(sample)*tokenBytes)
	s.starts, s.checksum = append(s.starts, s.starts[s.Len()]+len(sample)), crc32.Update(s.checksum, castagnoli, raw)
	_, err := s.writer.Write(raw)
	return noRoom(err)
}

// seal ends the writing, and makes the samples readable.
func (s *store) seal() (err error) {
	n := s.starts[s.Len()]
	if err = s.writer.Flush(); err == nil {
		s.mapped, err = mapfile.Map(s.file, n*tokenBytes)
	}
	if err == nil {
		s.tokens = unsafe.Slice((*Token)(unsafe.Pointer(unsafe.SliceData(s.mapped))), n)
	}
	return noRoom(err)
}

// Len is the number of samples.
func (s *store) Len() int { return len(s.starts) - 1 }

// Sample returns a sample's tokens, which are valid until Close.
func (s *store) Sample(i int32) []Token { return s.tokens[s.starts[i]:s.starts[i+1]] }

// Close frees the tokens. A second call does nothing.
func (s *store) Close() (err error) {
	if s.mapped != nil {
		err = mapfile.Unmap(s.mapped)
	}
	if s.file != nil {
		err = errors.Join(err, s.file.Close())
	}
	s.file, s.mapped, s.tokens = nil, nil, nil
	return err
}
