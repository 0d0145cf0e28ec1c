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
)

// note is what one rank tells another when a group begins, stalls or ends. Those of one sender arrive in order.
type note struct {
	says  verb
	from  int
	group groupID

	count  collective.Handle // started
	reason *reason           // aborted, and bye after a failure
}

type verb int

const (
	started verb = iota // so many collectives in the group
	entered             // the making of the group's communicator, so it is the hearer's turn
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
	noteWords = 6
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
	for i, word := range [noteWords]int{int(n.says), n.from, int(n.group), int(n.count), r.matches, len(r.text)} {
		binary.LittleEndian.PutUint64(b[8*i:], uint64(word))
	}
	copy(b[8*noteWords:], r.text)
}

func decode(b []byte) note {
	var w [noteWords]int
	for i := range w {
		w[i] = int(binary.LittleEndian.Uint64(b[8*i:]))
	}
	n := note{says: verb(w[0]), from: w[1], group: groupID(w[2]), count: collective.Handle(w[3])}
	if w[5] > 0 {
		n.reason = &reason{string(b[8*noteWords:][:w[5]]), w[4]}
	}
	return n
}
