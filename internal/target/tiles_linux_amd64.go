package target

import (
	"sync"

	"golang.org/x/sys/unix"
)

// mayUseTiles asks Linux to save AMX's registers for this process. Until it agrees, a tile instruction is a SIGILL.
var mayUseTiles = sync.OnceValue(func() bool {
	const requestPermission, tileData = 0x1023, 18
	_, _, failure := unix.Syscall(unix.SYS_ARCH_PRCTL, requestPermission, tileData, 0)
	return failure == 0
})
