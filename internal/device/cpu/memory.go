package cpu

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrNoMemory means that the machine cannot give a program the memory it needs.
var ErrNoMemory = errors.New("not enough memory")

const hugePage = 2 << 20

// Overhead is the most that a device takes beyond its [Footprint], by rounding up to a whole page.
const Overhead = hugePage

// mapping is zeroed memory outside Go's heap, whose size would otherwise set the collector's pace.
type mapping struct {
	whole []byte
	bytes []byte // starts on a huge page
}

func allocate(size int) (*mapping, error) {
	m, err := reserve(size)
	if err == nil {
		touch(m.bytes)
	}
	return m, err
}

// touch makes memory ours now, and not in the middle of a step. It also puts it near the calling thread.
func touch(zeros []byte) {
	for i := 0; i < len(zeros); i += os.Getpagesize() {
		zeros[i] = 0
	}
}

func reserve(size int) (*mapping, error) {
	if free, known := AvailableMemory(); known && size > free {
		return nil, fmt.Errorf("%w: a rank needs %d bytes, and %d are available", ErrNoMemory, size, free)
	}
	whole, err := unix.Mmap(-1, 0, roundUp(size, hugePage)+hugePage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("%w: mapping %d bytes for a rank: %w", ErrNoMemory, size, err)
	}
	start := int(address(whole))
	aligned := whole[roundUp(start, hugePage)-start:]
	adviseHugePages(aligned[:roundUp(size, hugePage)])
	return &mapping{whole, aligned[:size]}, nil
}

func (m *mapping) free() error { return unix.Munmap(m.whole) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// AvailableMemory is how many more bytes this process can use without being swapped or killed, if
// the system says: the least that the machine and each enclosing control group allow.
func AvailableMemory() (bytes int, known bool) { return availableMemory(os.DirFS("/")) }

func availableMemory(root fs.FS) (bytes int, known bool) {
	kilobytes, known := number(root, "proc/meminfo", "MemAvailable:")
	bytes = kilobytes << 10
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		_, entry, _ := strings.Cut(strings.TrimSpace(line), ":")
		controller, group, _ := strings.Cut(entry, ":")
		files, ok := cgroupFiles[controller]
		for dir := path.Join(files.mount, group); ok && strings.HasPrefix(dir, files.mount); dir = path.Dir(dir) {
			limit, limited := number(root, path.Join(dir, files.limit), "")
			used, _ := number(root, path.Join(dir, "memory.stat"), files.used)
			if limited && (!known || limit-used < bytes) {
				bytes, known = max(limit-used, 0), true
			}
		}
	}
	return bytes, known
}

// cgroupFiles says where versions 2 and 1 of control groups keep their limit, and under which key
// they count the memory that cannot be reclaimed.
var cgroupFiles = map[string]struct{ mount, limit, used string }{
	"":       {"sys/fs/cgroup", "memory.max", "anon "},
	"memory": {"sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "},
}

// number reads the number that follows key at the start of a line.
func number(root fs.FS, file, key string) (int, bool) {
	text, _ := fs.ReadFile(root, file)
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			n, err := strconv.Atoi(word)
			return n, err == nil
		}
	}
	return 0, false
}
