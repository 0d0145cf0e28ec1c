package profile

import (
	"maps"
	"slices"
)

// Omit leaves out of the profile whatever a rank does until it calls resume. A nil Profile ignores it.
func (p *Profile) Omit(rank int) (resume func()) {
	if p == nil {
		return func() {}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.tracks[slices.IndexFunc(p.tracks, func(t *track) bool { return t.rank == rank })]
	events, kernels, waits := len(t.events), slices.Clone(t.kernels), maps.Clone(t.waits)
	return func() { t.events, t.kernels, t.waits = t.events[:events], kernels, waits }
}
