package config

// Keys lists the dotted keys that dscc acts on.
func Keys() (paths []string) {
	for _, k := range keys {
		if k.status == statusBuilt || k.path == keyOptimizer || k.path == keyScheduler {
			paths = append(paths, k.path)
		}
	}
	return paths
}
