package data

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"github.com/dscc-dev/dscc/internal/option"
)

// This file reads numbers as spreadsheets write them: 1,234.5 and 1.234,5 and 12% and ($3) and TRUE.

var (
	errNotNumber = errors.New("is not a number")
	errMissing   = errors.New("is missing; fill it in, or remove the row")
)

// bareNumber parts a cell into a sign, digits with their marks, an exponent and a percent sign.
var bareNumber = regexp.MustCompile(`^([-+]?)([.,]?\d[\d.,' ]*)([eE][-+]?\d+)?(%?)$`)

// numeral is a cell that is a number, once its decimal mark is known.
type numeral struct {
	sign, digits, exponent string
	percent                bool
}

func isMissing(cell string) bool {
	switch strings.ToLower(cell) {
	case "", "-", "?", "na", "n/a", "#n/a", "nan", "null":
		return true
	}
	return false
}

func parseNumeral(cell string) (n numeral, ok bool) {
	switch strings.ToLower(cell) {
	case "true":
		return numeral{digits: "1"}, true
	case "false":
		return numeral{digits: "0"}, true
	}
	cell = strings.TrimSpace(strings.Map(plainRune, strings.Trim(cell, `'="`))) // '1 and ="1" keep a spreadsheet from reformatting
	if inner, ok := strings.CutPrefix(cell, "("); ok && strings.HasSuffix(inner, ")") {
		cell = "-" + strings.TrimSpace(strings.TrimSuffix(inner, ")"))
	}
	parts := bareNumber.FindStringSubmatch(gaps.Replace(cell))
	if parts == nil {
		return n, false
	}
	n = numeral{parts[1], parts[2], parts[3], parts[4] != ""}
	_, byPoint := n.plain('.')
	_, byComma := n.plain(',')
	return n, byPoint || byComma
}

func plainRune(r rune) rune {
	switch {
	case r == '−' || r == '–':
		return '-'
	case r == '’':
		return '\''
	case unicode.IsSpace(r):
		return ' '
	case unicode.Is(unicode.Sc, r):
		return -1
	}
	return r
}

// grouped matches a whole number, with one separator between its thousands or its lakhs, or with none.
var grouped = regexp.MustCompile(`^(\d*|[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+|( \d{3})+|('\d{3})+)|[1-9]\d?(,\d\d)+,\d{3})$`)

var (
	separators = strings.NewReplacer(",", "", ".", "", " ", "", "'", "")
	gaps       = strings.NewReplacer("- ", "-", " %", "%")
)

// plain writes n in Go's syntax, if it can have this decimal mark.
func (n numeral) plain(mark byte) (string, bool) {
	whole, fraction, _ := strings.Cut(n.digits, string(mark))
	if !grouped.MatchString(whole) || strings.ContainsAny(fraction, ".,' ") || n.exponent != "" && strings.ContainsAny(whole, ".,' ") {
		return "", false
	}
	return n.sign + separators.Replace(whole) + "." + fraction + n.exponent, true
}

// markOf is the only decimal mark that a cell can have, or 0.
func markOf(cell string) byte {
	if !strings.ContainsAny(cell, ".,") {
		return 0
	}
	n, ok := parseNumeral(cell)
	_, byPoint := n.plain('.')
	switch _, byComma := n.plain(','); {
	case !ok || byPoint && byComma:
		return 0
	case byPoint:
		return '.'
	}
	return ','
}

// notation is how one file writes numbers.
type notation struct {
	mark  byte
	known bool // and not only usual for the file's delimiter
}

// isPlain reports whether a cell has only the characters of a decimal number in Go's syntax.
func (s notation) isPlain(cell string) bool {
	for _, b := range []byte(cell) {
		if (b < '0' || b > '9') && b != '-' && b != '+' && b != 'e' && b != 'E' && (b != '.' || s.mark != '.') {
			return false
		}
	}
	return true
}

func (s notation) parse(cell string) (float64, error) {
	if s.isPlain(cell) {
		if x, err := strconv.ParseFloat(cell, 64); err == nil {
			return x, nil
		}
	}
	n, ok := parseNumeral(cell)
	switch {
	case isMissing(cell):
		return 0, errMissing
	case !ok:
		return 0, errNotNumber
	case !s.known && (strings.Contains(n.digits, ",") || s.mark != '.' && strings.Contains(n.digits, ".")):
		return 0, fmt.Errorf("could have a decimal mark or a thousands separator; say which mark the file has with %v . or %v ,", option.Decimal, option.Decimal)
	}
	text, ok := n.plain(s.mark)
	if !ok {
		return 0, errors.New("has another decimal mark than the file's " + strconv.Quote(string(s.mark)) + "; write all numbers one way")
	}
	if n.percent && n.exponent == "" {
		text, n.percent = text+"e-2", false // which rounds once
	}
	x, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return 0, errors.New("is too large for a float")
	} else if n.percent {
		x /= 100
	}
	return x, nil
}

func isNumber(cell string) bool {
	_, err := notation{mark: '.', known: true}.parse(cell)
	return err == nil || markOf(cell) != 0
}

// cellError matches what a spreadsheet shows for a formula that failed, such as #DIV/0!.
var cellError = regexp.MustCompile(`^#([A-Z/0]+[!?]|NV)$`)

// isValue reports whether a cell is a number, or stands where one should be.
func isValue(cell string) bool {
	return isNumber(cell) || cell != "" && isMissing(cell) || cellError.MatchString(cell)
}
