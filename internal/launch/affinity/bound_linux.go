package affinity

import "golang.org/x/sys/unix"

func bound() (mask []byte, known bool) {
	var set unix.CPUSet
	err := unix.SchedGetaffinity(0, &set)
	mask = make([]byte, mostCores/8)
	for core := range mostCores {
		if set.IsSet(core) {
			mask[core/8] |= 1 << (core % 8)
		}
	}
	return mask, err == nil
}
