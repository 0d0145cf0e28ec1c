// Package show writes values for people to read.
package show

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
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

// Bytes writes a size in the binary unit that suits it.
func Bytes(n int) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	const prefixes = "KMGTPE"
	size, power := float64(n)/1024, 0
	for ; size >= 1024; power++ {
		size /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", size, prefixes[power])
}

// Names quotes the first few of some names, and counts the rest.
func Names(names []string) string {
	quoted := make([]string, min(len(names), listed))
	for i := range quoted {
		quoted[i] = fmt.Sprintf("%q", names[i])
	}
	return list(quoted, len(names))
}

// List is [Names] for phrases, which it does not quote.
func List(phrases []string) string { return list(phrases, len(phrases)) }

// listed is how many items a message shows of a long list.
const listed = 6

func list(first []string, all int) string {
	if all > listed {
		return fmt.Sprintf("%s and %d more", strings.Join(first[:listed], ", "), all-listed)
	}
	return strings.Join(first, ", ")
}
