package runtime

import (
	"context"
	"hash/crc32"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// The ranks that share out a replica must be given the same batches. A loop that picks its samples by rank
// would train on nonsense and show no sign of it, so the batches before the first update are compared.

// noteBatch adds the batch that has just been fed to this rank's checksum.
func (e *Engine) noteBatch() {
	if e.comparesBatches {
		for _, input := range e.batch {
			e.batchSum = crc32.Update(e.batchSum, crc32.IEEETable, input)
		}
	}
}

// compareBatches fails the engine, on every rank, if two ranks of a replica's stage were given different batches.
func (e *Engine) compareBatches(ctx context.Context) error {
	e.comparesBatches = false
	sums, err := share(ctx, e, e.batchSum, nil)
	s := &e.program.Settings
	for rank, sum := range sums {
		if first := s.FirstRank(s.StageOf(rank), s.ReplicaOf(rank)); sum != sums[first] {
			return e.fail(badinput.Errorf("ranks %d and %d share out one replica's work, and were given different batches; choose the samples by Replica, and not by Rank", first, rank))
		}
	}
	return err
}
