// Package show writes values for people to read.
package show

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
)

// Printable spells out, as Go does, whatever a terminal would obey and not show. Line breaks and tabs stay.
func Printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if invalid := r == utf8.RuneError && size == 1; !invalid && (unicode.IsGraphic(r) || r == '\n' || r == '\t') {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return out.String()
}

// Bytes writes a size in the binary unit that suits it, with one decimal.
func Bytes(n int) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	whole := n
	for whole >= 1024 {
		whole /= 1024
	}
	return humanize.IBytesN(uint64(n), len(strconv.Itoa(whole))+1)
}

// Names quotes the first few of some names, and counts the rest. It truncates a very long name, such as a whole
// line that was taken for a column's.
func Names(names []string) string { return FirstNames(names, listed) }

// FirstNames is [Names] for up to n of them.
func FirstNames(names []string, n int) string {
	quoted := make([]string, min(len(names), n))
	for i := range quoted {
		if quoted[i] = fmt.Sprintf("%.*q", longestName, names[i]); utf8.RuneCountInString(names[i]) > longestName {
			quoted[i] += "..."
		}
	}
	return list(quoted, len(names))
}

// List is [Names] for phrases, which it does not quote.
func List(phrases []string) string { return list(phrases[:min(len(phrases), listed)], len(phrases)) }

const (
	listed      = 6  // items that a message shows of a long list
	longestName = 80 // characters
)

func list(first []string, all int) string {
	if all == 0 {
		return "none"
	}
	if all > len(first) {
		return fmt.Sprintf("%s and %d more", strings.Join(first, ", "), all-len(first))
	}
	return strings.Join(first, ", ")
}
