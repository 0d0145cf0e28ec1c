package mpi

import (
	"os"
	"testing"
)

func TestOnlyTheTransportsPagesStayRegistered(t *testing.T) {
	page, heap := uintptr(os.Getpagesize()), make([]byte, 1<<20)
	var r registrations
	r.keep(nil, heap[500_000:600_000], heap[:0], heap[100_001:200_000])
	below, above := r.others()[0], r.others()[1]
	if gap := address(heap[100_001:]) - (below[0] + below[1]); gap >= page || below[0] > page || below[1]%page != 0 {
		t.Errorf("below %p, %#x is unmapped", &heap[100_001], below)
	}
	if gap := above[0] - address(heap[600_000:]); gap >= page || above[0]%page != 0 || above[0]+above[1] != addressLimit {
		t.Errorf("above %p, %#x is unmapped", &heap[600_000], above)
	}
}
