package mapfile

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapping is a file in memory, and what the file was like when it was mapped.
type mapping struct {
	data     []byte
	path     string
	absolute string // the same, whatever becomes of the working folder
	sums     checksums
	stat     unix.Stat_t
	file     *os.File // nil unless it is kept open
}

// live is every mapping that has not been unmapped, oldest first.
var live struct {
	sync.Mutex
	mappings []*mapping

	// A fault runs deferred calls, which may unmap its file before [Guard] can look for it.
	lastChanged *mapping
}

// Map maps the first size bytes of a file, read-only. The caller may then close the file.
func Map(f *os.File, size int) ([]byte, error) {
	m, err := newMapping(f, size, false)
	if err != nil {
		return nil, err
	}
	return m.data, nil
}

func newMapping(f *os.File, size int, keepOpen bool) (m *mapping, err error) {
	if m = (&mapping{path: f.Name()}); keepOpen {
		m.file = f
	}
	m.absolute, _ = filepath.Abs(m.path) // without one, the file counts as [Gone]
	if err := unix.Fstat(int(f.Fd()), &m.stat); err != nil {
		return nil, err
	}
	if m.data, err = unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ, unix.MAP_PRIVATE); err != nil {
		return nil, err
	}
	live.Lock()
	defer live.Unlock()
	live.mappings = append(live.mappings, m)
	return m, nil
}

// Unmap ends a mapping that Map made. It returns an [ErrChanged] if the file has changed since.
func Unmap(data []byte) (err error) {
	live.Lock()
	defer live.Unlock()
	if i := indexAt(address(data)); i >= 0 {
		if err = live.mappings[i].check(); err != nil {
			live.lastChanged = live.mappings[i]
		}
		live.mappings = slices.Delete(live.mappings, i, i+1)
	}
	return errors.Join(err, unix.Munmap(data))
}

// Shed takes bytes that will not be needed soon out of the process's resident memory, if they are part of a mapping.
// They stay readable, from the file. Any other bytes are left alone.
func Shed(data []byte) {
	live.Lock()
	defer live.Unlock()
	if i := indexAt(address(data)); i >= 0 {
		whole := live.mappings[i].data
		start := int(address(data) - address(whole))
		begin, end := max(start-faultAround, 0), min(start+len(data)+faultAround, len(whole))
		_ = unix.Madvise(whole[begin-begin%os.Getpagesize():end], unix.MADV_DONTNEED) // a refusal costs only memory
	}
}

// faultAround is how far from a page that is touched the kernel may map others too.
const faultAround = 2 << 20

// indexAt finds the live mapping that holds an address, or returns -1. The caller holds the lock.
func indexAt(addr uintptr) int {
	return slices.IndexFunc(live.mappings, func(m *mapping) bool { return m.holds(addr) })
}

func (m *mapping) holds(addr uintptr) bool { return addr-address(m.data) < uintptr(len(m.data)) }

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }
