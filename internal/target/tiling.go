package target

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This file is the cost model of a GPU's matmul. The split-K pass and the kernel's schedule both follow it, and so agree.
// It counts one processor's cycles. A wave gives each processor a tile, and takes as long however few of them have one.

// Product is a batch of matmuls, as the model sees it.
type Product struct {
	Batch, M, N, K int
	DType          ir.DType // of the operands
	Unpacks        [2]bool  // the left or the right one is NF4

	// What the fused epilogue takes for each element, apart from passing it through shared memory.
	EpilogueInstructions, EpilogueBytes int
}

// Tiling is a way to run a product. Its fields are those of a kernel's schedule.
type Tiling struct {
	Rows, Columns, Warps int
	Persistent, PingPong bool
}

// throughput is what a processor does in a cycle, while all the others do the same. The arithmetic and the memory's
// bandwidth are from the data sheets of the A100, the RTX 4090 and the H100. The cache's is an estimate.
type throughput struct {
	multiplyAdds            map[int]float64 // by the bytes of an operand
	instructions            float64         // of single threads
	cacheBytes, memoryBytes float64
}

var throughputs = map[string]throughput{
	"sm_80":  {map[int]float64{4: 64, 2: 1024}, 64, 32, 13},
	"sm_89":  {map[int]float64{4: 128, 2: 256, 1: 512}, 128, 16, 3},
	"sm_90a": {map[int]float64{4: 128, 2: 2048, 1: 4096}, 128, 64, 14},
}

const (
	kTileBytes = 128
	minDepth   = 512 // of a part of k, to fill the load pipeline

	stagingInstructions = 4    // that take a sum from its register to the thread that finishes it
	unpackCycles        = 2    // more, for a line of NF4 than for one that is copied
	barrierCycles       = 100  // for each k-tile, where the warps that multiply also fetch
	fillCycles          = 1000 // until a block's first k-tile has arrived
	setUpCycles         = 1000 // of a persistent block's mbarriers, tensor maps and registers
	launchCycles        = 3000 // between two kernels
)

// operandBytes is the size of the elements that t multiplies. It widens the 8-bit floats that its tensor cores lack.
func (t Target) operandBytes(p Product) int {
	if slices.Contains(t.GPU().NarrowFloats, p.DType) {
		return p.DType.Size()
	}
	return max(p.DType.Size(), 2)
}

// Tilings lists the ways for a GPU to run a product, the fastest first. The last resort is always among them: 64 × 64, and not persistent.
func (t Target) Tilings(p Product) []Tiling {
	all := []Tiling{{Rows: 64, Columns: 64, Warps: 4}, {Rows: 64, Columns: 128, Warps: 4}, {Rows: 128, Columns: 128, Warps: 8}}
	add := func(kind Tiling, shapes ...[2]int) {
		for _, shape := range shapes {
			kind.Rows, kind.Columns = shape[0], shape[1]
			all = append(all, kind)
		}
	}
	plain, shared, pingPong := Tiling{Warps: 8}, Tiling{Warps: 8, Persistent: true}, Tiling{Warps: 8, Persistent: true, PingPong: true}
	switch size := t.operandBytes(p); {
	case size == 4 || !t.GPU().HasWarpGroups:
		if add(Tiling{Warps: 4}, [2]int{128, 64}); size == 2 {
			add(plain, [2]int{192, 128}, [2]int{128, 256}, [2]int{256, 128})
		}
	case size == 1: // Each k-tile has partial sums of its own.
		add(plain, [2]int{128, 64})
		add(shared, [2]int{128, 64}, [2]int{128, 128})
		add(pingPong, [2]int{64, 128})
	default:
		add(plain, [2]int{128, 64}, [2]int{128, 192}, [2]int{128, 256})
		add(shared, [2]int{128, 64}, [2]int{128, 128}, [2]int{128, 192}, [2]int{128, 256}, [2]int{256, 128})
		add(pingPong, [2]int{64, 64}, [2]int{64, 128}, [2]int{64, 192}, [2]int{128, 128}, [2]int{64, 256})
	}
	slices.SortStableFunc(all, func(a, b Tiling) int { return cmp.Compare(t.cycles(p, a), t.cycles(p, b)) })
	return all
}

func covering(extent, unit int) int { return (extent + unit - 1) / unit }

// overlapped is the time of two things that run at once, and hide half of the shorter.
func overlapped(a, b float64) float64 { return max(a, b) + min(a, b)/2 }

func (t Target) cycles(p Product, s Tiling) float64 {
	rate, size := throughputs[t.SM], t.operandBytes(p)
	waves := float64(covering(p.Batch*covering(p.M, s.Rows)*covering(p.N, s.Columns), max(t.Processors, 1)))
	sums, kTiles := float64(s.Rows*s.Columns), float64(covering(p.K*size, kTileBytes))

	multiply := sums * float64(kTileBytes/size) / rate.multiplyAdds[size]
	fetch := 0.0
	for side, lines := range []int{s.Rows, s.Columns} {
		if fetch += float64(lines*kTileBytes) / rate.cacheBytes; p.Unpacks[side] {
			fetch += float64(lines * unpackCycles)
		}
	}
	mainLoop := kTiles * overlapped(multiply, fetch)
	// A processor stores at half the rate at which it loads.
	epilogue := sums * overlapped(float64(stagingInstructions+p.EpilogueInstructions)/rate.instructions, float64(2*p.EpilogueBytes)/rate.cacheBytes)
	switch {
	case s.PingPong:
		return setUpCycles + fillCycles + waves*max(mainLoop, epilogue) + min(mainLoop, epilogue)
	case s.Persistent:
		return setUpCycles + fillCycles + waves*(mainLoop+epilogue)
	}
	return waves * (fillCycles + mainLoop + kTiles*barrierCycles + epilogue)
}

// SplitK says into how many parts of what depth to cut k, so that a product with few tiles fills whole waves. The parts'
// float32 sums are stored, and a second kernel adds them. A CPU splits nothing, for its code must not depend on its threads.
// The epilogue is left out, since the order of a sum must not depend on what is fused with it.
func (t Target) SplitK(p Product) (parts, depth int) {
	const sumBytes, worthwhile = 4, 0.95
	parts, depth = 1, p.K
	if !t.IsGPU() {
		return parts, depth
	}
	cycles := func(parts, depth int) float64 {
		cut := Product{Batch: p.Batch * parts, M: p.M, N: p.N, K: depth, DType: p.DType, EpilogueBytes: sumBytes}
		return t.cycles(cut, t.Tilings(cut)[0])
	}
	best, unit := cycles(parts, depth), max(kTileBytes/t.operandBytes(p), 64)
	for wanted := 2; wanted <= min(p.K/minDepth, t.Processors); wanted++ {
		each := covering(p.K, wanted*unit) * unit
		n := covering(p.K, each)
		adding := launchCycles + float64(n*p.Batch*p.M*p.N*sumBytes)/(throughputs[t.SM].memoryBytes*float64(t.Processors))
		if total := cycles(n, each) + adding; total < worthwhile*best {
			best, parts, depth = total, n, each
		}
	}
	return parts, depth
}
