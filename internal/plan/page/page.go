// Package page writes a compiled step as one HTML page that needs nothing else.
//
// The markup and the script are fixed. All that comes from a model travels as compressed JSON, and
// the script puts it in the page only as text.
package page

import (
	"compress/gzip"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"encoding/json"
	"io"
	"strings"

	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

var (
	//go:embed page.html
	markup string
	//go:embed page.css
	style string
	//go:embed page.js
	script string
)

// Page is what a page shows.
type Page struct {
	Title    string
	Plan     any // marshalled as JSON
	Program  *program.Program
	Final    *ir.Module
	Pipeline strategy.Pipeline
	Cluster  simulate.Model
	History  *History // may be nil
}

// Write writes the page.
func (p *Page) Write(w io.Writer) error {
	stages, err := p.stages()
	if err != nil {
		return err
	}
	content := map[string]any{"title": p.Title, "plan": p.Plan, "stages": stages, "timelines": p.timelines(stages), "kernels": p.kernels(), "passes": []pass{}}
	for _, s := range stages {
		s.thin()
	}
	if p.History != nil {
		content["passes"] = p.History.passes
	}
	text, err := json.Marshal(content)
	if err != nil {
		return err
	}
	_, err = strings.NewReplacer(
		"{{style}}", style, "{{style hash}}", hash(style), "{{script}}", script, "{{script hash}}", hash(script), "{{content}}", pack(string(text)),
	).WriteString(w, markup)
	return err
}

type kernel struct {
	Name string `json:"name"`
	Work int    `json:"work"`
	Text string `json:"text"`
}

func (p *Page) kernels() (kernels []kernel) {
	for i, k := range p.Program.Kernels {
		kernels = append(kernels, kernel{k.Name, k.Work, strings.Join(linesOf(p.Final.Kernels[i].String()), "\n")})
	}
	return kernels
}

func hash(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "sha256-" + base64.StdEncoding.EncodeToString(sum[:])
}

// pack gives gzip in base64, which no browser can take for markup.
func pack(text string) string {
	var packed strings.Builder
	encoder := base64.NewEncoder(base64.StdEncoding, &packed)
	zipper := gzip.NewWriter(encoder)
	_, _ = io.WriteString(zipper, text) // a Builder takes every write
	_ = zipper.Close()
	_ = encoder.Close()
	return packed.String()
}
