package mpi

import (
	"os"

	"github.com/ebitengine/purego"
)

// UCX keeps pages registered with the network card only if it will hear when they are unmapped, which its own hooks
// may not tell it here (see settings). Open MPI tells it. Under MPICH, the transport does.
//
// The transport's own buffers are never unmapped. It cannot see MPI free a collective's temporaries, so before each collective
// takes new ones, it calls all other memory unmapped. UCX holds on to a registration for as long as that is in use.

const (
	vmUnmapped   = 1 << 17 // UCM_EVENT_VM_UNMAPPED
	addressLimit = 1 << 48 // Linux maps nothing above it unless asked to
	hookMode     = "UCX_MEM_MMAP_HOOK_MODE"
)

// registrations is UCX's cache of them, if it is the transport's to keep true.
type registrations struct {
	unmapped   uintptr // ucm_vm_munmap, or 0
	begin, end uintptr // of the part of Go's heap that has the buffers which MPI has been given
}

// adoptRegistrations must come before MPI_Init. It does nothing if the library has no UCX, or the user has turned the hooks on.
func adoptRegistrations(library uintptr) (r registrations) {
	declare, missing := purego.Dlsym(library, "ucm_set_external_event")
	if missing != nil || os.Getenv(hookMode) != "none" {
		return r
	}
	if r.unmapped, missing = purego.Dlsym(library, "ucm_vm_munmap"); missing == nil {
		_, _, _ = purego.SyscallN(declare, vmUnmapped)
	}
	return r
}

// keep widens what stays registered to take in some buffers.
func (r *registrations) keep(buffers ...[]byte) {
	for _, b := range buffers {
		if begin, end := address(b), address(b)+uintptr(len(b)); len(b) > 0 && r.end == 0 {
			r.begin, r.end = begin, end
		} else if len(b) > 0 {
			r.begin, r.end = min(r.begin, begin), max(r.end, end)
		}
	}
}

// others is the start and the size of the memory below and above that. UCX registers whole pages.
func (r *registrations) others() [2][2]uintptr {
	page := uintptr(os.Getpagesize())
	below, above := max(r.begin/page*page, 2*page), (r.end+page-1)/page*page
	return [2][2]uintptr{{page, below - page}, {above, addressLimit - above}}
}

// forgetOthers has UCX drop the registrations of all memory but the transport's, before MPI starts a request.
func (l *library) forgetOthers(next request) {
	if l.cache.keep(next.data, next.result); l.cache.unmapped == 0 || next.op == send || next.op == receive {
		return
	}
	for _, run := range l.cache.others() {
		l.invoke(function{address: l.cache.unmapped}, run[0], run[1])
	}
}
