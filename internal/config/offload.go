package config

import "slices"

// Offload says which state a GPU leaves in host memory. A CPU ignores it.
type Offload struct {
	Optimizer bool // masters and moments, which the host then updates; and the gradients, where they are sharded
	Param     bool // the weights that the model reads, between their uses
}

const keyCPUOffload = "dscc.cpu_offload"

func (r resolver) offload(c Config) Offload {
	fsdp := r.offloads(c.Backend == FullySharded, "dscc.ddp_backend is not fully_sharded", keyCPUOffload)
	return Offload{
		Optimizer: r.offloads(c.Sharding.Stage > 0, "ZeRO is off", zero+"offload_optimizer.device", zero+"cpu_offload") || fsdp,
		Param: r.offloads(c.Sharding.Stage == 3, "only ZeRO stage 3 offloads parameters",
			zero+"offload_param.device", zero+"cpu_offload_param", zero+"cpu_offload_params") || fsdp,
	}
}

// offloads reports whether any of some keys is on, and may be. Each is a switch or names a device.
func (r resolver) offloads(allowed bool, otherwise string, paths ...string) (on bool) {
	for _, path := range paths {
		switch value := get[any](r.values, path, nil); {
		case !slices.Contains([]any{true, "cpu", "nvme"}, value):
		case !allowed:
			r.overrule(path, "%s", otherwise)
		default:
			if on = true; value == "nvme" {
				r.note("%s is taken as cpu: dscc offloads to host memory only", r.quote(path))
			}
		}
	}
	return on
}

// offloadKeys adds the keys that give c.Offload to the objects zero_optimization and dscc.
func (c Config) offloadKeys(sharding, own object) {
	if c.Backend == FullySharded && c.Offload.Optimizer {
		own["cpu_offload"] = true
		return
	}
	for key, on := range map[string]bool{"offload_optimizer": c.Offload.Optimizer, "offload_param": c.Offload.Param} {
		if on {
			sharding[key] = object{"device": "cpu"}
		}
	}
}
