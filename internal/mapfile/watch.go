package mapfile

import (
	"errors"
	"fmt"
	"runtime/debug"
	"slices"

	"golang.org/x/sys/unix"
)

// A mapping shows whatever is written to its file, and reading past a new end of the file is a SIGBUS.
// This file turns both into errors. Replacing a file by a rename, or deleting it, does no harm.

// ErrChanged means that a file was written to while it was mapped.
var ErrChanged = errors.New("changed while dscc was reading it")

// Watch is some mappings whose files must not change. It is valid until one of them is closed.
type Watch []*mapping

// WatchFiles watches the newest mapping of each path that has one.
func WatchFiles(paths ...string) (w Watch) {
	live.Lock()
	defer live.Unlock()
	newest := map[string]*mapping{}
	for _, m := range live.mappings {
		newest[m.path] = m
	}
	for _, path := range paths {
		if m := newest[path]; m != nil {
			w = append(w, m)
		}
	}
	return w
}

// WatchBytes watches the mappings, if any, that hold some bytes.
func WatchBytes(all ...[]byte) (w Watch) {
	live.Lock()
	defer live.Unlock()
	for _, data := range all {
		if i := indexAt(address(data)); i >= 0 && !slices.Contains(w, live.mappings[i]) {
			w = append(w, live.mappings[i])
		}
	}
	return w
}

// Read is [Guard] for a function that reads the watched bytes. If it returns nil, they were what had been mapped.
func (w Watch) Read(read func() error) error {
	err := Guard(read)
	for _, m := range w {
		if changed := m.check(); changed != nil {
			return changed // any other error follows from it
		}
	}
	return err
}

// Guard calls body, and returns an error in place of any fault that this goroutine meets in a mapping.
func Guard(body func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if thrown := recover(); thrown != nil {
			if err = explainFault(thrown); err == nil {
				panic(thrown)
			}
		}
	}()
	return body()
}

func explainFault(thrown any) error {
	fault, ok := thrown.(interface{ Addr() uintptr })
	if !ok {
		return nil
	}
	live.Lock()
	defer live.Unlock()
	m := live.lastChanged
	if i := indexAt(fault.Addr()); i >= 0 {
		m = live.mappings[i]
	} else if m == nil || !m.holds(fault.Addr()) {
		return nil
	}
	return fmt.Errorf("%s %w: it was cut short, or its disk has failed", m.path, ErrChanged)
}

// check compares the file's size and time with those it was mapped at. With the file open, it allocates nothing.
func (m *mapping) check() error {
	var now unix.Stat_t
	if m.file != nil {
		_ = unix.Fstat(int(m.file.Fd()), &now)
	} else {
		_ = unix.Stat(m.path, &now)
	}
	switch was := &m.stat; {
	case now.Dev != was.Dev || now.Ino != was.Ino: // the path leads elsewhere now, or nowhere
	case now.Size != was.Size:
		return fmt.Errorf("%s %w: it had %d bytes, and now has %d", m.path, ErrChanged, was.Size, now.Size)
	case now.Mtim != was.Mtim:
		return fmt.Errorf("%s %w: it has a new modification time", m.path, ErrChanged)
	}
	return nil
}
