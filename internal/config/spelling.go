package config

import (
	"strings"

	"github.com/hbollon/go-edlib"
)

// isNearMiss reports whether a name is a misspelling of a real one. Case and separators aside, it is at most
// three edits away, fewer if it is short, or else one is most of the other and begins it.
func isNearMiss(name, real string) bool {
	bare := strings.NewReplacer("_", "", "-", "", " ", "")
	short, long := strings.ToLower(bare.Replace(name)), strings.ToLower(bare.Replace(real))
	if len(short) > len(long) {
		short, long = long, short
	}
	edits := min((len(long)+2)/6, 3)
	return strings.HasPrefix(long, short) && 3*len(short) >= 2*len(long) || len(long)-len(short) <= edits && distance(short, long) <= edits
}

// nearest returns the candidate fewest edits from word, or "" if even that one is unlike it.
func nearest(word string, candidates []string) string {
	best, least := "", len(word)*2/5+1
	for _, candidate := range candidates {
		if len(word)-len(candidate) >= least {
			continue
		}
		if d := distance(strings.ToLower(word), strings.ToLower(candidate)); d < least {
			best, least = candidate, d
		}
	}
	return best
}

// distance counts the insertions, deletions, changes and swaps of neighbours that turn a into b.
func distance(a, b string) int { return edlib.OSADamerauLevenshteinDistance(a, b) }
