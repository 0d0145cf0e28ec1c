package mpi

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch/launcher"
)

// library is the [link] that MPI gives. All that it points MPI to is on Go's heap, which does not move.
type library struct {
	abi
	functions
	active   []transfer
	requests []byte // an MPI_Request for each
	indices  []int32
	answer   int32
	frame    [8]uintptr // purego would allocate a list of arguments for each call
}

func connect(launch launcher.Launch) (link, error) {
	applySettings()
	restore := keepSignals()
	defer restore()
	path, a, f, err := load(launch.MPI)
	if err != nil {
		return nil, err
	}
	restore() // MPI_Init may take long
	l := &library{abi: a, functions: f}
	if err := l.call(l.initThread, 0, 0, threadFunneled, l.out()); err != nil {
		return nil, err
	}
	err = cmp.Or(l.call(l.setErrhandler, l.world, l.errorsReturn), l.call(l.commRank, l.world, l.out()))
	rank := int(l.answer)
	if err := cmp.Or(err, l.call(l.commSize, l.world, l.out())); err != nil {
		return nil, err
	}
	if size := int(l.answer); rank != launch.Rank || size != max(launch.Size, 1) {
		return nil, badinput.Errorf("%s made this process rank %d of %d, but %s takes it for rank %d of %d, so they are not of one MPI; "+
			"use that library's own launcher, or set %s to the path of this launcher's library", launch.Name, launch.Rank, launch.Size, path, rank, size, LibraryVariable)
	}
	return l, nil
}

func address[E any](s []E) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(s))) }

// out is where MPI may leave an int.
func (l *library) out() uintptr { return uintptr(unsafe.Pointer(&l.answer)) }

func (l *library) invoke(f function, args ...uintptr) int32 {
	result, _, _ := purego.SyscallN(f.address, l.frame[:copy(l.frame[:], args)]...)
	return int32(result)
}

func (l *library) call(f function, args ...uintptr) error {
	code := l.invoke(f, args...)
	if code == 0 {
		return nil
	}
	text := make([]byte, maxErrorString+1)
	_, _, _ = purego.SyscallN(l.errorString.address, uintptr(code), uintptr(unsafe.Pointer(&text[0])), l.out())
	return fmt.Errorf("%s failed: %s", f.name, text[:bytes.IndexByte(text, 0)])
}

// request makes room for one more, and returns its address.
func (l *library) request(t transfer) uintptr {
	var blank [8]byte
	l.active, l.indices, l.requests = append(l.active, t), append(l.indices, 0), append(l.requests, blank[:l.requestBytes]...)
	return address(l.requestOf(len(l.active) - 1))
}

func (l *library) requestOf(i int) []byte { return l.requests[i*l.requestBytes:][:l.requestBytes] }

func (l *library) exchange(start []transfer, ended []*int) ([]*int, error) {
	var refused error
	for _, t := range start {
		f, peer := l.isend, t.peer
		if t.receives {
			f = l.irecv
		}
		if peer == anyPeer {
			peer = l.anySource
		}
		switch err := l.call(f, address(t.data), uintptr(len(t.data)), l.bytes, uintptr(peer), uintptr(t.tag), l.world, l.request(t)); {
		case err != nil && t.receives:
			return ended, err
		case err != nil:
			l.forget(len(l.active) - 1)
			refused = &unreachable{t.peer, err}
		}
	}
	err := l.call(l.testsome, uintptr(len(l.active)), address(l.requests), l.out(), address(l.indices), l.noStatus)
	if err != nil || l.answer <= 0 {
		return ended, cmp.Or(err, refused)
	}
	done := l.indices[:l.answer]
	slices.Sort(done)
	for _, i := range slices.Backward(done) {
		ended = append(ended, l.active[i].pending)
		l.forget(int(i))
	}
	return ended, refused
}

// forget gives a request's place to the last.
func (l *library) forget(i int) {
	last := len(l.active) - 1
	l.active[i] = l.active[last]
	copy(l.requestOf(i), l.requestOf(last))
	l.active, l.indices, l.requests = l.active[:last], l.indices[:last], l.requests[:last*l.requestBytes]
}

func (l *library) pause(d time.Duration) {
	if d > 0 {
		l.invoke(l.usleep, uintptr(d.Microseconds()))
	}
}

const quietEnd = 500 * time.Millisecond

// finish leaves no request open, as MPI_Finalize demands. A send cannot be cancelled, so each process takes
// in whatever failed collectives still hold for it, until a barrier says that all have got rid of theirs.
func (l *library) finish() error {
	sink := transfer{data: make([]byte, maxPiece), peer: anyPeer, tag: anyTag, receives: true}
	sending := func() bool { return slices.ContainsFunc(l.active, func(t transfer) bool { return !t.receives }) }
	pollWhile := func(condition func() bool, sinks bool) (err error) {
		for err == nil && condition() {
			var start []transfer
			if sinks && !slices.ContainsFunc(l.active, func(t transfer) bool { return t.tag == anyTag }) {
				start = append(start, sink)
			}
			_, err = l.exchange(start, nil)
			l.pause(nap)
		}
		return err
	}
	for _, step := range []func() error{
		func() error { return pollWhile(sending, true) },
		func() error { return l.call(l.ibarrier, l.world, l.request(transfer{})) },
		func() error { return pollWhile(sending, true) },
		l.cancelAll,
		func() error { return pollWhile(func() bool { return len(l.active) > 0 }, false) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	// Over TCP, MPICH 4.0 hangs if a process answers another's MPI_Finalize before it has begun its own.
	// So each falls silent for longer than the others can still be polling.
	l.pause(quietEnd)
	return l.call(l.finalize)
}

func (l *library) cancelAll() (err error) {
	for i := range l.active {
		err = cmp.Or(err, l.call(l.cancel, address(l.requestOf(i))))
	}
	return err
}
