package ptxsim

import (
	"strconv"
	"strings"
)

// scanner cuts PTX into words, strings and single marks. An opcode and its modifiers are one word.
type scanner struct {
	rest  string
	token string // the next one; empty at the end
	line  int    // of the last one taken
	ahead int    // the line of token
}

func isWordByte(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || isDigit(c) || c == '.' || c == '%' || c == '_' || c == '$'
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

// advance moves on by one token.
func (s *scanner) advance() {
	s.line = s.ahead
	for {
		n, blank := s.measure()
		s.token, s.rest = s.rest[:n], s.rest[n:]
		if !blank {
			return
		}
		s.ahead += strings.Count(s.token, "\n")
	}
}

// measure returns the length of the token, white space or comment that comes next.
func (s *scanner) measure() (n int, blank bool) {
	through := func(from int, end string) int {
		if i := strings.Index(s.rest[from:], end); i >= 0 {
			return from + i + len(end)
		}
		return len(s.rest)
	}
	switch {
	case s.rest == "":
		return 0, false
	case s.rest[0] <= ' ':
		return 1, true
	case strings.HasPrefix(s.rest, "//"):
		return through(2, "\n"), true
	case strings.HasPrefix(s.rest, "/*"):
		return through(2, "*/"), true
	case s.rest[0] == '"':
		return through(1, `"`), false
	}
	for {
		switch {
		case n < len(s.rest) && isWordByte(s.rest[n]):
			n++
		case strings.HasPrefix(s.rest[n:], "::"):
			n += 2
		default:
			return max(n, 1), false
		}
	}
}

func (s *scanner) take() string {
	token := s.token
	if token == "" {
		failf("the text ends too soon")
	}
	s.advance()
	return token
}

func (s *scanner) accept(token string) bool {
	if s.token != token {
		return false
	}
	s.advance()
	return true
}

func (s *scanner) expect(token string) {
	if got := s.take(); got != token {
		failf("found %q where %q should be", got, token)
	}
}

func (s *scanner) name() string {
	word := s.take()
	if !isWordByte(word[0]) || isDigit(word[0]) || word[0] == '.' {
		failf("found %q where a name should be", word)
	}
	return word
}

// list calls item for each element of a list that commas separate, and takes the mark that ends it.
func (s *scanner) list(end string, item func()) {
	if s.accept(end) {
		return
	}
	for item(); s.accept(","); {
		item()
	}
	s.expect(end)
}

// number reads an integer, or the bits of a float32 written as 0fXXXXXXXX.
func (s *scanner) number() (bits uint64, isFloat bool) {
	if s.accept("-") {
		return -s.integer(), false
	}
	word := s.take()
	digits, base := strings.TrimSuffix(word, "U"), 0
	if isFloat = len(word) == 10 && strings.EqualFold(word[:2], "0f"); isFloat {
		digits, base = word[2:], 16
	}
	bits, err := strconv.ParseUint(digits, base, 64)
	if err != nil {
		failf("found %q where a number should be", word)
	}
	return bits, isFloat
}

func (s *scanner) integer() uint64 {
	n, isFloat := s.number()
	if isFloat {
		failf("found a float where an integer should be")
	}
	return n
}

// count reads a size or a number of things.
func (s *scanner) count() int {
	n := s.integer()
	if n == 0 || n > maxVariableSize {
		failf("the count %d is not from 1 to %d", int64(n), maxVariableSize)
	}
	return int(n)
}
