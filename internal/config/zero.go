package config

func (r resolver) sharding() Sharding {
	s := Sharding{Stage: get(r.values, keyStage, 0)}
	switch s.Stage {
	case 1, 2:
		s.GatherBucket = get[int](r.values, zero+"allgather_bucket_size", 5e8)
	case 3:
		s.PrefetchBucket = get[int](r.values, stage3+"prefetch_bucket_size", 5e7)
		s.MaxLive = get[int](r.values, stage3+"max_live_parameters", 1e9)
		s.Persist = get[int](r.values, stage3+"param_persistence_threshold", 1e5)
	}
	return s
}
