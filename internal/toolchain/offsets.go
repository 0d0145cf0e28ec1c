package toolchain

import (
	"fmt"
	"regexp"
	"strconv"
)

// longOffset matches an access whose offset has ten digits or more: its start, its register, the offset and its end.
var longOffset = regexp.MustCompile(`((?:ld|st)\.[^\n\[]*)\[(%\w+)\+(-?\d{10,})\]([^\n;]*;)`)

// addFarOffsets gives an addition of its own to each offset that an address cannot hold. PTX allows 32 signed bits there,
// and before version 19 LLVM folds in any constant.
func addFarOffsets(ptx []byte) []byte {
	return longOffset.ReplaceAllFunc(ptx, func(access []byte) []byte {
		parts := longOffset.FindSubmatch(access)
		start, register, offset, end := parts[1], parts[2], parts[3], parts[4]
		if _, err := strconv.ParseInt(string(offset), 10, 32); err == nil {
			return access
		}
		return fmt.Appendf(nil, "{ .reg .b64 far; add.s64 far, %s, %s; %s[far]%s }", register, offset, start, end)
	})
}
