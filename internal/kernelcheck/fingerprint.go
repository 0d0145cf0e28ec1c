package kernelcheck

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"
)

// Code is a module of PTX, cut into its kernels.
type Code struct {
	header  string
	entries map[string]string // by name
}

// SplitPTX finds the kernels of a module.
func SplitPTX(ptx string) Code {
	parts := strings.Split(ptx, ".entry ")
	code := Code{parts[0], map[string]string{}}
	for _, entry := range parts[1:] {
		name, body, _ := strings.Cut(entry, "(")
		code.entries[strings.TrimSpace(name)] = strings.TrimSuffix(body, ".visible ")
	}
	return code
}

// incidental matches what depends on a kernel's place in its module: comments, and the function's number in labels.
var incidental = regexp.MustCompile(`//.*|BB\d+`)

// Fingerprint is a hash of the trial's code, IR, launch and overlaps. No name or address is in it, so programs
// that have a kernel in common agree on it.
func (t *Trial) Fingerprint(code Code) string {
	launch := t.Kernel
	launch.Name = ""
	ptx := incidental.ReplaceAllLiteralString(code.header+strings.ReplaceAll(code.entries[t.Kernel.Name], t.Kernel.Name, ""), "")
	return hash(strings.Fields(ptx), strings.Replace(t.IR(), t.Kernel.Name, "", 1), launch, t.owners())
}

func hash(parts ...any) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%#v", parts)))
}

// IR is the kernel's text, without the names of the model's modules.
func (t *Trial) IR() string {
	bare := t.Func.Clone(t.Func.Name)
	for _, v := range bare.Values {
		v.Scope, v.Sharding = "", nil
	}
	return bare.String()
}
