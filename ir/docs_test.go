package ir_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func reference(t *testing.T) string {
	page, err := os.ReadFile("../docs/ir.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(page)
}

func TestTheReferenceDefinesEveryOp(t *testing.T) {
	_, section, _ := strings.Cut(reference(t), "\n## Ops")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, op := range ir.Ops() {
		if !regexp.MustCompile("(?m)^\\| [^|]*`" + op.String() + "[ `]").MatchString(section) {
			t.Errorf("no table under Ops in docs/ir.md has %v in its first column", op)
		}
	}
}

func TestTheExamplesOfTheReferenceParse(t *testing.T) {
	examples := regexp.MustCompile("(?s)```ir\\s(.*?)```").FindAllStringSubmatch(reference(t), -1)
	if len(examples) == 0 {
		t.Fatal("docs/ir.md has no example")
	}
	for _, example := range examples {
		checkRoundTrip(t, parse(t, example[1]))
	}
}
