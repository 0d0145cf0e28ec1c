package mpi

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// note is what one rank tells another, apart from data. Those of one sender arrive in order.
type note struct {
	says  verb
	from  int
	group groupID

	tag       int // started: for the data that the sender is to get in this group
	signature signature
	reason    *reason // aborted, and bye after a failure
}

type verb int

const (
	started verb = iota // its next collective in the group
	left                // the group, and all that came from it
	aborted             // likewise
	bye                 // the process is ending
)

// groupID is the same on all ranks of a group, though they never confer: it is a hash of how the group came about.
type groupID uint64

// child names the n-th group of those ranks to be made from this one.
func (id groupID) child(ranks []int, n int) groupID {
	sum := sha256.Sum256(fmt.Append(nil, id, ranks, n))
	return groupID(binary.LittleEndian.Uint64(sum[:]))
}

// signature is all about a call that the ranks must agree on.
type signature struct {
	kind, dtype, distance, root, bytes int
	cuts                               int // a hash of each buffer's length
}

var kinds = []collective.Kind{
	"", collective.AllReduce, collective.AllMax, collective.Broadcast, collective.ReduceScatter, collective.AllGather, collective.Shift,
}

func sign(call *collective.Call) signature {
	s := signature{kind: max(slices.Index(kinds, call.Kind), 0), dtype: int(call.DType), distance: call.Distance, root: call.Root}
	for _, buffers := range [...][][]byte{call.In, call.Out} {
		for _, b := range buffers {
			s.bytes, s.cuts = s.bytes+len(b), (s.cuts+len(b)+1)*0x100000001b3
		}
	}
	return s
}

// name is that of the collective, for messages.
func (s signature) name() string { return cmp.Or(string(kinds[s.kind]), "a barrier") }

// difference names the first thing on which two unequal signatures disagree, and gives both values.
func (s signature) difference(t signature) (what string, inS, inT any) {
	switch {
	case s.kind != t.kind:
		return "the kind", s.name(), t.name()
	case s.dtype != t.dtype:
		return "the element type", ir.DType(s.dtype), ir.DType(t.dtype)
	case s.distance != t.distance:
		return "the distance", s.distance, t.distance
	case s.root != t.root:
		return "the root", s.root, t.root
	case s.bytes != t.bytes:
		return "the size in bytes", s.bytes, t.bytes
	}
	return "the cut into buffers", "one way", "another"
}

// reason is an error of another process: its text, and which of the known errors it matched.
type reason struct {
	text    string
	matches int // a bit for each
}

var known = []error{collective.ErrAborted, collective.ErrMismatch, collective.ErrStuck, badinput.Err}

func reasonOf(err error) *reason {
	if err == nil {
		return nil
	}
	r := &reason{text: cmp.Or(err.Error(), "an error")}
	if len(r.text) > maxReason {
		r.text = strings.ToValidUTF8(r.text[:maxReason-len("...")], "") + "..."
	}
	for i, kind := range known {
		if errors.Is(err, kind) {
			r.matches |= 1 << i
		}
	}
	return r
}

func (r *reason) Error() string { return r.text }

func (r *reason) Is(target error) bool {
	i := slices.Index(known, target)
	return i >= 0 && r.matches>>i&1 != 0
}

// A note travels as some 64-bit words, and then the text of its reason.
const (
	noteWords = 12
	maxNote   = 4096
	maxReason = maxNote - 8*noteWords
)

func (n *note) size() int {
	if n.reason == nil {
		return 8 * noteWords
	}
	return 8*noteWords + len(n.reason.text)
}

func (n *note) encode(b []byte) {
	var r reason
	if n.reason != nil {
		r = *n.reason
	}
	s := &n.signature
	for i, word := range [noteWords]int{
		int(n.says), n.from, int(n.group), n.tag, s.kind, s.dtype, s.distance, s.root, s.bytes, s.cuts, r.matches, len(r.text),
	} {
		binary.LittleEndian.PutUint64(b[8*i:], uint64(word))
	}
	copy(b[8*noteWords:], r.text)
}

func decode(b []byte) note {
	var w [noteWords]int
	for i := range w {
		w[i] = int(binary.LittleEndian.Uint64(b[8*i:]))
	}
	n := note{says: verb(w[0]), from: w[1], group: groupID(w[2]), tag: w[3], signature: signature{w[4], w[5], w[6], w[7], w[8], w[9]}}
	if w[11] > 0 {
		n.reason = &reason{string(b[8*noteWords:][:w[11]]), w[10]}
	}
	return n
}
