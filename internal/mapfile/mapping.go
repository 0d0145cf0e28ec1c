package mapfile

import (
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// live is every mapping that Map has made and Unmap has not ended.
var live struct {
	sync.Mutex
	mappings [][]byte
}

// Map maps the first size bytes of a file, read-only.
func Map(f *os.File, size int) ([]byte, error) {
	data, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ, unix.MAP_PRIVATE)
	if err == nil {
		live.Lock()
		defer live.Unlock()
		live.mappings = append(live.mappings, data)
	}
	return data, err
}

// Unmap ends a mapping that Map made.
func Unmap(data []byte) error {
	live.Lock()
	defer live.Unlock()
	live.mappings = slices.DeleteFunc(live.mappings, func(m []byte) bool { return address(m) == address(data) })
	return unix.Munmap(data)
}

// Shed takes bytes that will not be needed soon out of the process's resident memory, if they are part of a mapping.
// They stay readable, from the file. Any other bytes are left alone.
func Shed(data []byte) {
	live.Lock()
	defer live.Unlock()
	for _, m := range live.mappings {
		if start := address(data) - address(m); start >= 0 && start+len(data) <= len(m) {
			_ = unix.Madvise(m[start-start%os.Getpagesize():start+len(data)], unix.MADV_DONTNEED) // a refusal costs only memory
		}
	}
}

func address(data []byte) int { return int(uintptr(unsafe.Pointer(unsafe.SliceData(data)))) }
