package mpi

import (
	"bytes"
	"cmp"
	"fmt"
	"runtime"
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
	cache    registrations
	active   []request
	requests []byte // an MPI_Request for each
	indices  []int32
	answer   int32
	groups   [2]uintptr  // where MPI may leave two MPI_Groups
	frame    [10]uintptr // purego would allocate a list of arguments for each call
}

func connect(launch launcher.Launch) (link, error) {
	applySettings()
	restore := keepSignals()
	defer restore()
	path, handle, err := load(launch.MPI)
	if err != nil {
		return nil, err
	}
	restore() // MPI_Init may take long
	l := new(library)
	if l.abi, l.functions, err = resolve(handle); err != nil {
		return nil, err
	} else if !l.tellsUCX {
		l.cache = adoptRegistrations(handle)
	}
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

// track makes room for one more MPI_Request, and returns its address.
func (l *library) track(r request) uintptr {
	var blank [8]byte
	l.active, l.indices, l.requests = append(l.active, r), append(l.indices, 0), append(l.requests, blank[:l.requestBytes]...)
	return address(l.requestOf(len(l.active) - 1))
}

func (l *library) requestOf(i int) []byte { return l.requests[i*l.requestBytes:][:l.requestBytes] }

// Open MPI makes a communicator with messages of the World's, so they need another tag than notes.
const noteTag, creationTag = 0, 1

func (l *library) start(r request) error {
	l.forgetOthers(r)
	data, result, block := address(r.data), address(r.result), uintptr(r.block)
	switch r.op {
	case send:
		return l.call(l.isend, data, uintptr(len(r.data)), l.bytes, uintptr(r.peer), noteTag, l.world, l.track(r))
	case receive:
		return l.call(l.irecv, data, uintptr(len(r.data)), l.bytes, uintptr(l.anySource), noteTag, l.world, l.track(r))
	case create:
		return l.create(r.comm)
	case free:
		return l.call(l.commFree, uintptr(unsafe.Pointer(&r.comm.handle)))
	case allReduce:
		return l.reduce(l.iallreduce, r)
	case reduceScatter:
		return l.reduce(l.ireduceScatterBlock, r)
	case allGather:
		return l.call(l.iallgather, data, block, l.bytes, result, block, l.bytes, r.comm.handle, l.track(r))
	case bcast:
		return l.call(l.ibcast, data, block, l.bytes, uintptr(r.peer), r.comm.handle, l.track(r))
	case allToAll:
		return l.call(l.ialltoall, data, block, l.bytes, result, block, l.bytes, r.comm.handle, l.track(r))
	}
	offsets := address(r.offsets)
	return l.call(l.ialltoallv, data, address(r.sent), offsets, l.bytes, result, address(r.received), offsets, l.bytes, r.comm.handle, l.track(r))
}

func (l *library) reduce(f function, r request) error {
	datatype, op := l.integers[r.size], l.sum
	if r.float {
		datatype = l.floats[r.size]
	}
	if r.max {
		op = l.max
	}
	return l.call(f, address(r.data), address(r.result), uintptr(r.block/r.size), datatype, op, r.comm.handle, l.track(r))
}

func (l *library) create(c *communicator) error {
	names := make([]int32, len(c.names))
	for i, name := range c.names {
		names[i] = int32(name)
	}
	var pinner runtime.Pinner // or it could lie on the stack, which moves
	pinner.Pin(&names[0])
	defer pinner.Unpin()
	everyone, members := &l.groups[0], &l.groups[1]
	at := func(handle *uintptr) uintptr { return uintptr(unsafe.Pointer(handle)) }
	return inTurn(
		func() error { return l.call(l.commGroup, l.world, at(everyone)) },
		func() error { return l.call(l.groupIncl, *everyone, uintptr(len(names)), address(names), at(members)) },
		func() error { return l.call(l.commCreateGroup, l.world, *members, creationTag, at(&c.handle)) },
		func() error { return l.call(l.setErrhandler, c.handle, l.errorsReturn) },
		func() error { return cmp.Or(l.call(l.groupFree, at(members)), l.call(l.groupFree, at(everyone))) },
	)
}

// inTurn takes some steps until one fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (l *library) exchange(start []request, ended []*int) ([]*int, error) {
	var refused error
	for _, r := range start {
		switch err := l.start(r); {
		case err != nil && r.op != send:
			return ended, err
		case err != nil:
			l.forget(len(l.active) - 1)
			refused = &unreachable{r.peer, err}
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

// finish leaves no request open, as MPI_Finalize demands. A send cannot be cancelled, so each process takes in whatever
// is still addressed to it, until a barrier says that all have got rid of theirs.
func (l *library) finish() error {
	sink := request{op: receive, data: make([]byte, maxNote)}
	has := func(op operation) bool {
		return slices.ContainsFunc(l.active, func(r request) bool { return r.op == op })
	}
	pollWhile := func(op operation) (err error) {
		for err == nil && has(op) {
			var start []request
			if !has(receive) {
				start = append(start, sink)
			}
			_, err = l.exchange(start, nil)
			l.pause(nap)
		}
		return err
	}
	err := inTurn(
		func() error { return pollWhile(send) },
		func() error { return l.call(l.ibarrier, l.world, l.track(request{op: send})) },
		func() error { return pollWhile(send) },
		l.cancelReceives,
		func() error { return pollWhile(receive) },
	)
	if err != nil {
		return err
	}
	// Over TCP, MPICH 4.0 hangs if a process answers another's MPI_Finalize before it has begun its own.
	// So each falls silent for longer than the others can still be polling.
	l.pause(quietEnd)
	return l.call(l.finalize)
}

func (l *library) cancelReceives() (err error) {
	for i, r := range l.active {
		if r.op == receive {
			err = cmp.Or(err, l.call(l.cancel, address(l.requestOf(i))))
		}
	}
	return err
}
