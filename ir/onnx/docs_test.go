package onnx_test

import (
	"flag"
	"os"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir/onnx"
)

var update = flag.Bool("update", false, "rewrite the list of ops in docs/onnx.md")

func TestEveryOpIsDocumented(t *testing.T) {
	const path, begin, end = "../../docs/onnx.md", "<!-- go test ./ir/onnx -update writes this list. -->\n", "\n\n"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for i, op := range onnx.Ops() {
		if i == 0 || op[0] != onnx.Ops()[i-1][0] {
			lines = append(lines, "-")
		}
		lines[len(lines)-1] += " `" + op + "`"
	}
	before, rest, _ := strings.Cut(string(page), begin)
	listed, after, _ := strings.Cut(rest, end)
	switch want := strings.Join(lines, "\n"); {
	case listed == want:
	case *update:
		write(t, path, []byte(before+begin+want+end+after))
	default:
		t.Errorf("docs/onnx.md does not list the table's ops; run go test ./ir/onnx -update")
	}
}
