package data

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/corpus"
)

// groupSteps is how many steps exchange their rows. Few of them then mix two lengths, and each length is spread over the epoch.
const groupSteps = 64

// grouping gives each step rows of like length, so that it can run at a short one. It takes a window of the shuffled
// rows, sorts them by the length that they are padded to, cuts them into steps, and shuffles those. The rows of
// one length stay in a random order, so they meet others in each epoch. A short last step is left as it is.
type grouping struct {
	rows        *corpus.Rows
	seed        uint64
	batch       int
	steps       int // that are whole, in an epoch
	epoch, from int // the window in members starts at this step, or -1
	members     []member
}

type member struct{ row, bucket int }

// newGrouping returns nil if the rows have one length.
func newGrouping(rows *corpus.Rows, seed uint64, batch int) *grouping {
	if rows == nil || len(rows.Lengths()) == 1 {
		return nil
	}
	steps := rows.Len() / batch
	return &grouping{rows: rows, seed: seed, batch: batch, steps: steps, from: -1, members: make([]member, min(steps, groupSteps)*batch)}
}

// at is row i of a whole step of an epoch.
func (g *grouping) at(epoch, step, i int) int {
	from := step - step%groupSteps
	steps := min(groupSteps, g.steps-from)
	if g.epoch != epoch || g.from != from {
		g.epoch, g.from = epoch, from
		members, shuffle := g.members[:steps*g.batch], newPermutation(g.rows.Len(), g.seed, epoch)
		for j := range members {
			row := shuffle.at(from*g.batch + j)
			bucket, _ := slices.BinarySearch(g.rows.Lengths(), g.rows.Length(row))
			members[j] = member{row, bucket}
		}
		slices.SortStableFunc(members, func(a, b member) int { return cmp.Compare(a.bucket, b.bucket) })
	}
	return g.members[newPermutation(steps, mix(g.seed)+uint64(from), epoch).at(step-from)*g.batch+i].row
}
