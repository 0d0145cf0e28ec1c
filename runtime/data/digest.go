package data

import (
	"fmt"
	"hash/crc32"
)

// Digest tells one data file from another, whatever their paths. It reads the whole file, at the speed of memory.
func (s *Source) Digest() string {
	return fmt.Sprintf("%d bytes with checksum %08x", len(s.file.Bytes), crc32.Checksum(s.file.Bytes, crc32.MakeTable(crc32.Castagnoli)))
}
