package config

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

const (
	keyPipelineSchedule = "pipeline.schedule"
	keyChunks           = "pipeline.chunks"
)

var pipelineSchedules = oneOf(string(strategy.OneForwardOneBackward), string(strategy.Interleaved), string(strategy.ZeroBubble))

// partitions leaves out ByType, which comes with a pattern.
var partitions = oneOf(string(strategy.ByParameters), string(strategy.Uniform), string(strategy.ByCost)).alias(string(strategy.ByParameters), "best")

func (r resolver) pipeline() (p strategy.Pipeline, err error) {
	p.Stages = get(r.values, keyStages, 1)
	if p.Partition, p.Pattern, err = r.partition(); err != nil {
		return p, err
	}
	if p.Stages == 1 && p.Partition != strategy.ByParameters {
		r.overrule(keyPartition, "%s is 1", keyStages)
		p.Partition, p.Pattern = strategy.ByParameters, ""
	}
	p.Schedule, p.Chunks = r.pipelineSchedule(p.Stages)
	return p, r.dividesRanks(keyStages, p.Stages)
}

func (r resolver) pipelineSchedule(stages int) (s strategy.PipelineSchedule, chunks int) {
	s = strategy.PipelineSchedule(get(r.values, keyPipelineSchedule, string(strategy.OneForwardOneBackward)))
	switch {
	case stages == 1:
		if s != strategy.OneForwardOneBackward {
			r.overrule(keyPipelineSchedule, "%s is 1", keyStages)
		}
		r.overrule(keyChunks, "%s is 1", keyStages)
		return "", 0
	case s != strategy.Interleaved:
		r.overrule(keyChunks, "%s is not %s", keyPipelineSchedule, strategy.Interleaved)
		return s, 0
	}
	return s, get(r.values, keyChunks, 2)
}

func (r resolver) partition() (p strategy.Partition, pattern string, err error) {
	written := get(r.values, keyPartition, string(strategy.ByParameters))
	if name, ok := partitions.convert(written); ok {
		return strategy.Partition(name.(string)), "", nil
	}
	method, pattern, _ := strings.Cut(written, ":")
	if !strings.EqualFold(method, string(strategy.ByType)) || pattern == "" {
		return "", "", fmt.Errorf("%s is %s; it must be %s, or type:REGEX", keyPartition, show(written), partitions.want)
	}
	if _, err := regexp.Compile(pattern); err != nil {
		return "", "", fmt.Errorf("%s is %s; after type: it needs a regular expression in Go's syntax: %s", keyPartition, show(written), printable(err.Error()))
	}
	return strategy.ByType, pattern, nil
}

// checkPipeline refuses the ZeRO stages that a pipeline cannot run.
func (r resolver) checkPipeline(c Config) error {
	switch {
	case c.Pipeline.Stages == 1:
	case c.Sharding.Stage >= 2 && c.Precision == ir.BF16:
		return fmt.Errorf("PP+BF16 only work for ZeRO Stage 1, but %s and %s; use stage 0 or 1", r.quote(keyStages), r.quote(keyStage))
	case c.Sharding.Stage == 3:
		return fmt.Errorf("%s does not go with %s, as a pipeline stage keeps its weights whole; use stage 0, 1 or 2", r.quote(keyStages), r.quote(keyStage))
	}
	return nil
}
