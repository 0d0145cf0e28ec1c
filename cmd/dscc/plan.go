package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// planning is one run of the plan command.
type planning struct {
	console
	job     *jobFlags
	cluster *plan.Cluster
	asJSON  bool
	page    string

	searches, suggests bool
	output             string
}

func planCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:   "plan MODEL",
		Short: "Show the memory, kernels and communication of a step, without running it",
		Example: "  dscc plan gpt2.onnx --config ds.json --ranks 8 --loss causal_lm --dim sequence=1024 --html plan.html\n" +
			"  dscc plan gpt2.onnx --config ds.json --ranks 8 --loss causal_lm --dim sequence=1024 --search --memory-limit 16GiB -o best.json",
		Args: oneModel(),
	}
	p := &planning{console: c, job: addJobFlags(command, c)}
	p.job.LossOnly = true // as for training
	p.job.addOfflineFlags(command)
	p.cluster = addClusterFlags(command)
	command.Flags().BoolVar(&p.asJSON, "json", false, "write the plan as JSON, with the resolved config")
	command.Flags().StringVar(&p.page, "html", "", "also write a page to `FILE`, with memory over the step, a timeline, the buckets and the passes")
	command.Flags().BoolVar(&p.searches, "search", false, "rank meshes, ZeRO stages, micro-batches and recomputation, and write the config of the fastest that fits")
	command.Flags().BoolVar(&p.suggests, "suggest", false, "as --search, but keys of --set give way if nothing fits with them")
	command.Flags().StringVarP(&p.output, "output", "o", "", "write the search's config to `FILE` (default: standard output)")
	command.RunE = func(_ *cobra.Command, args []string) error { return p.run(args[0]) }
	return command
}

func (p *planning) run(model string) error {
	searches := p.searches || p.suggests
	if p.output != "" && !searches {
		return badinput.Errorf("-o names the file for the config that a search finds; add --search, or leave it out")
	} else if err := p.job.takeShapes(); err != nil {
		return err
	}
	files := p.job.inputs(model)
	if err := errors.Join(checkOutput(files, "--html", p.page), checkOutput(files, "-o", p.output)); err != nil {
		return err
	}
	if searches {
		if err := p.search(model); err != nil || p.page == "" {
			return err
		}
	}
	var history plan.History
	if p.page != "" {
		p.job.AfterPass = history.Record
	}
	program, err := p.job.loadOffline(model)
	if err == nil && p.page != "" {
		err = atomicfile.Write(p.page, func(w io.Writer) error { return plan.WritePage(w, program, *p.cluster, &history) })
	}
	if err != nil || searches || isStdout(p.page) {
		return err
	}
	result, err := plan.Of(program)
	if err != nil {
		return err
	}
	if result.Estimate, err = plan.EstimateOf(program, *p.cluster); err != nil {
		return err
	} else if p.asJSON {
		return writeJSON(p.out, result)
	}
	return errors.Join(writePlan(p.out, result), writeRoofline(p.out, result.Roofline), writeEstimate(p.out, result.Estimate))
}

func writeJSON(out io.Writer, value any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func writePlan(out io.Writer, p *plan.Plan) error {
	w, c := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0), p.Config
	fmt.Fprintf(w, "Target\t%s\n", show.Printable(p.Target))
	fmt.Fprintf(w, "Training\t%s\n", p.Training)
	fmt.Fprintf(w, "Batch\t%d = %s × %s × %s\n", c.GlobalBatch(),
		count(c.Replicas(), "replica", "replicas"), count(c.Accumulation, "micro-batch", "micro-batches"), count(c.MicroBatch, "sample", "samples"))
	fmt.Fprintf(w, "Parameters\t%s trainable, %s frozen\n", grouped(p.Parameters), grouped(p.FrozenParameters))
	fmt.Fprintf(w, "Kernels\t%d distinct, %s in a step\n", p.Kernels, count(p.Launches, "launch", "launches"))

	memory, collectives := "Memory of each rank", "Collectives in a step"
	if len(p.Stages) > 0 {
		memory, collectives = "Memory in the largest stage", "Collectives in a step of stage 0"
	}
	fmt.Fprintf(w, "\n%s\t%10s\n", memory, show.Bytes(p.PeakBytes))
	for _, use := range p.Memory {
		if use.Bytes > 0 {
			fmt.Fprintf(w, "  %s\t%10s\t%3.0f%%\n", use.Purpose, show.Bytes(use.Bytes), 100*float64(use.Bytes)/float64(p.PeakBytes))
		}
	}
	fmt.Fprintf(w, "Model state among that\t%10s\n", show.Bytes(p.StateBytes))
	if p.HostBytes > 0 {
		fmt.Fprintf(w, "Offloaded to the host\t%10s\n", show.Bytes(p.HostBytes))
	}
	writeStages(w, p.Stages)
	writeMesh(w, p.Mesh)
	writeOps(w, p)
	if len(p.Collectives) > 0 {
		fmt.Fprintf(w, "\n%s\n", collectives)
	}
	for _, kind := range slices.Sorted(maps.Keys(p.Collectives)) {
		total := p.Collectives[kind]
		fmt.Fprintf(w, "  %s\t%10s\t%s\n", kind, show.Bytes(total.Bytes), count(total.Calls, "call", "calls"))
	}
	if len(p.Buckets) > 0 {
		fmt.Fprintf(w, "\nGradient buckets, which close at %s\n", show.Bytes(c.Reduction.BucketBytes))
	}
	const listed = 20
	for i, b := range p.Buckets[:min(len(p.Buckets), listed)] {
		fmt.Fprintf(w, "  %d\t%10s\t%s\n", i+1, show.Bytes(b.Bytes), count(b.Tensors, "tensor", "tensors"))
	}
	if more := len(p.Buckets) - listed; more > 0 {
		fmt.Fprintf(w, "  and %d more, which --json lists\n", more)
	}
	return w.Flush()
}

func writeStages(w io.Writer, stages []plan.Stage) {
	if len(stages) > 0 {
		fmt.Fprintf(w, "\nPipeline stages\t%10s\tactivations\tbubble (estimated)\tidle/work\tlive micro-batches\tmodules\n", "memory")
	}
	for i, s := range stages {
		fmt.Fprintf(w, "  %d\t%10s\t%10s\t%3.0f%%\t%.3f\t%d\t%s\n",
			i, show.Bytes(s.PeakBytes), show.Bytes(s.Activations), 100*s.Bubble, s.Idle, s.Slots, show.Printable(strings.Join(s.Modules, " ")))
	}
}

// writeMesh shows the first group of each kind, unless every rank is a replica and there is only the world.
func writeMesh(w io.Writer, m plan.Mesh) {
	if len(m.Axes) == 0 || len(m.Axes) == 1 && m.Axes[0].Name == ir.DataAxis {
		return
	}
	var axes []string
	for _, axis := range m.Axes {
		axes = append(axes, fmt.Sprint(show.Printable(axis.Name), " ", axis.Size))
	}
	fmt.Fprintf(w, "\nMesh: %s\n  group\tranks of the first\tits collectives in a step\n", strings.Join(axes, " × "))
	for _, g := range m.Groups {
		var traffic []string
		for _, kind := range slices.Sorted(maps.Keys(g.Collectives)) {
			traffic = append(traffic, fmt.Sprintf("%s %s in %s", kind, show.Bytes(g.Collectives[kind].Bytes), grouped(g.Collectives[kind].Calls)))
		}
		ranks := strings.Trim(fmt.Sprint(g.Ranks), "[]")
		if n := len(g.Ranks); n > 4 {
			ranks = fmt.Sprintf("%d %d … %d (%s)", g.Ranks[0], g.Ranks[1], g.Ranks[n-1], grouped(n))
		}
		fmt.Fprintf(w, "  %s\t%s\t%s\n", show.Printable(g.Name), ranks, strings.Join(traffic, ", "))
	}
}

// writeOps counts the model's ops by precision, if there is more than one.
func writeOps(w io.Writer, p *plan.Plan) {
	used := map[ir.DType]int{}
	for _, counts := range p.Ops {
		maps.Copy(used, counts)
	}
	delete(used, ir.F32)
	if len(used) == 0 {
		return
	}
	dtypes := append(slices.Sorted(maps.Keys(used)), ir.F32)
	fmt.Fprint(w, "\nOps of the model")
	for _, dtype := range dtypes {
		fmt.Fprintf(w, "\t%10v", dtype)
	}
	for _, name := range slices.Sorted(maps.Keys(p.Ops)) {
		fmt.Fprint(w, "\n  ", show.Printable(name))
		for _, dtype := range dtypes {
			fmt.Fprintf(w, "\t%10d", p.Ops[name][dtype])
		}
	}
	fmt.Fprintln(w)
}

func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return grouped(n) + " " + many
}

// grouped writes a count with commas between its thousands.
func grouped(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", grouped(n/1000), n%1000)
}
