package mapfile

import (
	"hash/crc32"
	"sync"

	"golang.org/x/sys/unix"
)

// A new modification time does not prove that the bytes are new. The first read of each block of a region, such as a
// tensor, records its checksum, and the block can then be read for as long as that agrees.

const blockSize = 64 << 10

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksums is those of the blocks of a mapping that were read before its file changed.
type checksums struct {
	mu sync.Mutex
	of map[blockID]uint32
}

type blockID struct {
	start uintptr
	size  int
}

func (c *checksums) get(block []byte) (sum uint32, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	sum, known = c.of[blockID{address(block), len(block)}]
	return sum, known
}

func (c *checksums) set(block []byte, sum uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.of == nil {
		c.of = map[blockID]uint32{}
	}
	c.of[blockID{address(block), len(block)}] = sum
}

// Copy fills dst from an offset in a region that may be part of a mapping, and sheds what it read. If the file has
// changed, it returns an [ErrChanged] unless those bytes have been read before and are still the same.
func Copy(dst, region []byte, offset int) error {
	w := WatchBytes(region)
	if len(w) == 0 || len(dst) == 0 {
		copy(dst, region[offset:])
		return nil
	}
	defer Shed(region[offset:][:len(dst)])
	for len(dst) > 0 {
		block := region[offset-offset%blockSize:]
		block = block[:min(len(block), blockSize)]
		n := min(len(dst), len(block)-offset%blockSize)
		if err := w[0].copyBlock(dst[:n], block, offset%blockSize); err != nil {
			return err
		}
		dst, offset = dst[n:], offset+n
	}
	return nil
}

func (m *mapping) copyBlock(dst, block []byte, offset int) error {
	sum, known := m.sums.get(block)
	changed := Watch{m}.Read(func() error {
		if copy(dst, block[offset:]); !known {
			sum = crc32.Checksum(block, castagnoli)
		}
		return nil
	})
	if !known {
		if changed == nil {
			m.sums.set(block, sum)
		}
		return changed
	} else if changed == nil {
		return nil
	}
	own := make([]byte, len(block)) // the file may be changing even now
	if Guard(func() error { copy(own, block); return nil }) != nil || crc32.Checksum(own, castagnoli) != sum {
		return changed
	}
	copy(dst, own[offset:])
	return nil
}

// Confirm returns the error that [Copy] would give for the whole of a region.
func Confirm(region []byte) error {
	buffer := make([]byte, min(len(region), faultAround))
	for at := 0; at < len(region); at += len(buffer) {
		if err := Copy(buffer[:min(len(buffer), len(region)-at)], region, at); err != nil {
			return err
		}
	}
	return nil
}

// Gone reports whether a region is part of a mapping whose path is no longer known to lead to those bytes.
func Gone(region []byte) bool {
	w := WatchBytes(region)
	if len(w) == 0 {
		return false
	}
	var now unix.Stat_t
	m := w[0]
	moved := unix.Stat(m.absolute, &now) != nil || now.Dev != m.stat.Dev || now.Ino != m.stat.Ino
	return moved || m.check() != nil && Confirm(region) != nil
}
