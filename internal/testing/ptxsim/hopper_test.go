package ptxsim

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
)

// wrapHopper makes a kernel k of body, for two warpgroups. There, %map is a tensor map of x, of 20 rows of 136 bytes in
// boxes of 8 by 128; %d describes the start of tile; and full and empty are mbarriers for one arrival each, which all threads know of.
// Thread 0 alone has %first, and thread 128 alone has %other. The first warp has %warp, and the first warpgroup %group.
func wrapHopper(body string) string {
	return `.version 8.0
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 tile[];
.visible .entry k(.param .u64 x, .param .align 64 .b8 map[128]) .maxntid 256, 1, 1 .minnctapersm 2 {
	.reg .pred %p, %first, %other, %warp, %group;
	.reg .b32 %r<4>, %t, %sum<4>;
	.reg .b64 %d, %x, %map;
	.shared .b64 full; .shared .b64 empty; .shared .b64 spare;
	ld.param.u64 %x, [x];
	mov.b64 %map, map;
	cvta.param.u64 %map, %map;
	mov.u64 %d, 0x4000004000000000;
	mov.u32 %t, %tid.x;
	setp.eq.u32 %first, %t, 0;
	setp.eq.u32 %other, %t, 128;
	setp.lt.u32 %warp, %t, 32;
	setp.lt.u32 %group, %t, 128;
	@%first mbarrier.init.shared::cta.b64 [full], 1;
	@%first mbarrier.init.shared::cta.b64 [empty], 1;
	fence.mbarrier_init.release.cluster;
	bar.sync 0;
` + body + "\n}"
}

// only keeps some statements for the threads that have a predicate.
func only(predicate string, statements ...string) string {
	return fmt.Sprintf(" { @!%%%s bra skip; %s skip: }", predicate, strings.Join(statements, ""))
}

func TestHopperTraps(t *testing.T) {
	await := func(barrier string, parity int) string {
		return fmt.Sprintf(" { again: mbarrier.try_wait.parity.shared::cta.b64 %%p, [%s], %d; @!%%p bra again; }", barrier, parity)
	}
	promise := func(bytes int) string {
		return fmt.Sprintf(" mbarrier.arrive.expect_tx.shared::cta.b64 _, [full], %d;", bytes)
	}
	loadAt := func(to, coordinates string) string {
		return " cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [" + to + "], [%map, {" + coordinates + "}], [full];"
	}
	resize := func(how string, n int) string { return fmt.Sprintf(" setmaxnreg.%s.sync.aligned.u32 %d;", how, n) }
	const (
		sync, proxy     = " bar.sync 0;", " fence.proxy.async.shared::cta;"
		read, write     = " ld.shared.u32 %r0, [tile];", " st.shared.u32 [tile], %t;"
		signal, release = " mbarrier.arrive.shared::cta.b64 _, [full];", " mbarrier.arrive.shared::cta.b64 _, [empty];"
		store           = " cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 16}], [tile]; cp.async.bulk.commit_group;"
		stored, sent    = " cp.async.bulk.wait_group 0;", " cp.async.bulk.wait_group.read 0;"
		readStored      = " ld.global.u32 %r0, [%x+4096];"
		copyAsync       = " cp.async.cg.shared.global [tile], [%x], 16;"
		copied          = " cp.async.wait_all;"
		consumers       = " bar.sync 1, 128;"
		multiply        = ` wgmma.fence.sync.aligned;
			wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%sum0, %sum1, %sum2, %sum3}, {%r1, %r1, %r1, %r1}, %d, 0, 1, 1, 0;
			wgmma.commit_group.sync.aligned;`
		multiplied = " wgmma.wait_group.sync.aligned 0;"
		lanesMeet  = " bar.warp.sync -1;"
	)
	load, filled := loadAt("tile", "0, 0"), await("full", 0)
	fill := promise(1024) + load
	refill := only("other", fill, await("empty", 0), fill, await("full", 1))
	ready := only("other", fill) + filled + sync
	third := " setp.eq.u32 %p, %t, 64;"
	for _, test := range []struct{ name, body, want string }{
		{"load", only("other", fill) + filled + read, ""},
		{"load, bytes before they are expected", only("other", load, promise(1024)) + filled + read, ""},
		{"load, contiguous", only("other", promise(32), " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%x], 32, [full];") + filled + read, ""},
		{"load, part of a piece", only("other", " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%x], 24, [full];"), "it copies 24 bytes"},
		{"load, a barrier for a wait", only("other", fill) + sync + read, "reads what a copy that signals the mbarrier at offset 0 of full writes"},
		{"load, wrong parity", only("other", fill) + sync + await("full", 1) + read, "lapped"},
		{"load, one try", only("other", fill) + sync + " mbarrier.try_wait.parity.shared::cta.b64 %p, [full], 0;" + read, "race on shared"},
		{"load, in flight at the end", only("other", fill), "the block exits with a copy in flight"},
		{"load, too many bytes expected", only("other", promise(1040), load) + filled, "lacks 0 arrivals and 16 bytes"},
		{"load, too few bytes expected", only("other", promise(1008), load) + filled, "wrong expect_tx count: copies bring 16 bytes more"},
		{"load, a box not expected", only("other", fill, loadAt("tile+1024", "0, 8")) + filled, "expected too few arrivals or bytes"},
		{"load, misaligned box", only("other", promise(1024), loadAt("tile+64", "0, 0")), "misaligned"},
		{"load, misaligned coordinate", only("other", promise(1024), loadAt("tile", "4, 0")), "misaligned"},
		{"load, past shared memory", only("other", promise(1024), loadAt("tile+2048", "0, 0")), "out of bounds"},
		{"load, wrong rank", only("other", strings.NewReplacer("2d", "1d", "0, 0", "0").Replace(fill)), "the tensor map has 2 axes"},
		{"map, no cvta", "mov.b64 %map, map; prefetch.tensormap [%map];", "does not come from cvta.param"},
		{"prefetch, out of bounds", "prefetch.global.L2 [%x+5120];", "out of bounds"},
		{"map, misaligned", "prefetch.tensormap [%map+-8];", "misaligned"},

		{"stage, reused", refill + only("group", filled, multiply, multiplied, consumers, only("first", release)), ""},
		{"stage, released before the wait", refill + only("group", filled, multiply, consumers, only("first", release), await("full", 1), multiplied), "a wgmma is still using"},
		{"stage, released too soon to be safe", refill + only("group", filled, multiply, consumers, only("first", release), multiplied), "race on shared"},
		{"stage, released by one warp", refill + only("group", filled, consumers, multiply, multiplied, only("first", release)), "race on shared"},
		{"stage, read and fenced", refill + only("warp", filled, read, proxy, lanesMeet, only("first", release)), ""},
		{"stage, read with no fence", refill + only("warp", filled, read, lanesMeet, only("first", release)), "no fence.proxy.async"},
		{"stage, released by one lane", refill + only("warp", filled, read, proxy, only("first", release)), "race on shared"},

		{"wgmma, a warp waits for the others' result", ready + only("group", only("warp", await("empty", 0)), multiply, multiplied,
			" setp.eq.u32 %p, %t, 32; @%p", release), "the rest of its warpgroup has not started"},

		{"proxy, the writer's fence", ready + only("other", copyAsync, copied, proxy) + sync + multiply + multiplied, ""},
		{"proxy, the reader's fence", ready + only("other", copyAsync, copied) + sync + proxy + multiply + multiplied, ""},
		{"proxy, no fence", ready + only("other", copyAsync, copied) + sync + multiply, "no fence.proxy.async"},
		{"proxy, a fence before the wait", ready + only("other", copyAsync, proxy, copied) + sync + multiply, "no fence.proxy.async"},
		{"proxy, the reader's fence too soon", ready + only("other", write) + only("group", proxy) + sync + multiply, "no fence.proxy.async"},
		{"proxy, the writer's fence too late", ready + only("other", write) + sync + only("other", proxy) + only("group", multiply), "no fence.proxy.async"},

		{"store", ready + only("first", write, proxy) + sync + only("other", store, stored, readStored, write), ""},
		{"store, no fence", ready + only("first", write) + sync + only("other", store), "no fence.proxy.async"},
		{"store, overwritten", ready + only("other", store, write), "still using offset 0 of tile"},
		{"store, only read", ready + only("other", store, sent, write, readStored), "still writing offset 4096 of argument 0"},
		{"store, another thread's wait", ready + only("other", store) + only("first", sent) + sync + only("first", write), "still using offset 0 of tile"},
		{"store, in flight at the end", ready + only("other", store), "the block exits with a copy"},
		{"store, ragged row", ready + only("other", strings.Replace(store, "{0,", "{64,", 1)), "crosses the end of a row"},
		{"store, negative coordinate", ready + only("other", strings.Replace(store, "16", "-1", 1)), "starts at the coordinate -1"},

		{"mbarrier, orders", only("other", write, signal) + filled + read, ""},
		{"mbarrier, a write after the arrival", only("other", signal, write) + filled + read, "race on shared"},
		{"mbarrier, new", await("full", 1), ""},
		{"mbarrier, by state", only("first", " mbarrier.arrive.shared.b64 %d, [full]; again: mbarrier.test_wait.shared.b64 %p, [full], %d; @!%p bra again;"), ""},
		{"mbarrier, no arrival", filled, "waits at line 23 (mbarrier.try_wait.parity.shared::cta.b64) for phase 0 of the mbarrier at offset 0 of full, which lacks 1 arrivals"},
		{"mbarrier, a cycle", only("first", filled, release) + only("other", await("empty", 0), signal), "deadlock"},
		{"mbarrier, two arrivals", only("first", signal) + only("other", signal), "no wait for the phase before"},
		{"mbarrier, too many arrivals", only("first", promise(16), signal), "too many arrivals"},
		{"mbarrier, too large an arrival", only("first", " mbarrier.arrive.shared.b64 _, [full], 2;"), "too many arrivals"},
		{"mbarrier, lapped", only("other", signal, filled, signal) + only("first", filled), "lapped"},
		{"mbarrier, could be lapped", only("first", signal, filled) + only("other", filled, signal), "lapped: phase 1 of the mbarrier at offset 0 of full may complete before warp 0"},
		{"mbarrier, late expect_tx", only("first", " mbarrier.expect_tx.shared.b64 [full], 1024;", load) + only("other", signal), "may complete before the expect_tx"},
		{"mbarrier, uninitialised", await("spare", 1), "there is no mbarrier"},
		{"mbarrier, not yet initialised", only("first", " mbarrier.init.shared.b64 [spare], 1;") + only("other", await("spare", 1)), "before its mbarrier.init"},
		{"mbarrier, initialised twice", only("first", " mbarrier.init.shared.b64 [full], 1;"), "holds an mbarrier"},
		{"mbarrier, no count", only("first", " mbarrier.init.shared.b64 [spare], 0;"), "the count 0"},
		{"mbarrier, read as memory", "ld.shared.u32 %r0, [full];", "holds an mbarrier"},
		{"mbarrier, made again", ready + only("first", " mbarrier.inval.shared.b64 [full]; mbarrier.init.shared.b64 [full], 1;", fill) + sync + filled + read, ""},
		{"mbarrier, invalid", only("first", " mbarrier.inval.shared.b64 [full];", signal), "there is no mbarrier"},
		{"mbarrier, invalid too soon", only("first", fill, " mbarrier.inval.shared.b64 [full];"), "a copy has yet to signal"},
		{"mbarrier, invalid under a wait", only("first", signal, filled) + only("other", filled, " mbarrier.inval.shared.b64 [full];"), "may still wait"},
		{"mbarrier, cp.async", only("other", copyAsync, " cp.async.mbarrier.arrive.noinc.shared.b64 [full];") + filled + read, ""},
		{"mbarrier, cp.async adds its arrival", only("other", copyAsync, " cp.async.mbarrier.arrive.shared.b64 [full];") + filled, "deadlock"},
		{"mbarrier, cp.async with no wait", only("other", copyAsync, " cp.async.mbarrier.arrive.noinc.shared.b64 [full];", read), "race on shared"},

		{"named, orders", only("first", write) + " @%group bar.arrive 1, 256; @!%group bar.sync 1, 256;" + only("other", read), ""},
		{"named, an arrival does not wait", only("other", write) + " @%group bar.arrive 1, 256; @!%group bar.sync 1, 256;" + only("first", write), "race on shared"},
		{"named, orders only its own", only("first", write) + only("group", consumers) + third + only("p", read) + only("other", read), "thread 128 of block 0"},
		{"named, shared by two groups", consumers, "race on barrier 1"},
		{"named, arrives twice", only("group", " bar.arrive 1, 256; bar.arrive 1, 256;"), "race on barrier 1"},
		{"named, two counts", "@%group bar.sync 1, 256; @!%group bar.sync 1, 224;", "another count"},
		{"named, too few come", only("group", " bar.sync 1, 160;"), "deadlock"},
		{"named, more than the block", "bar.sync 1, 288;", "deadlock: barrier 1 awaits 288 threads"},
		{"named, part of a warp", "bar.sync 1, 48;", "no barrier 1 for 48 threads"},
		{"named, too high", "bar.sync 16;", "no barrier 16"},
		{"elect", "elect.sync _|%p, -1;" + only("warp", only("p", write)), ""},
		{"elect, not the first", only("warp", " elect.sync _|%p, -1;", only("p", write), only("first", read)), "uninitialised"},

		{"registers", "@%group" + resize("inc", 216) + " @!%group" + resize("dec", 40), ""},
		{"registers, more than the pool", "@%group" + resize("inc", 224) + " @!%group" + resize("dec", 40), "deadlock: the warp waits for more registers"},
		{"registers, wrong direction", resize("dec", 136), "wrong direction"},
		{"registers, one warp", only("warp", resize("dec", 40)), "divergent warpgroup"},
		{"registers, two counts", "@%warp" + resize("dec", 40) + " @!%warp" + resize("dec", 48), "divergent warpgroup"},
		{"registers, twice", resize("dec", 48) + resize("dec", 40), "has not synchronised"},
		{"registers, twice with a barrier", resize("dec", 48) + sync + resize("inc", 128), ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			m, err := Parse(wrapHopper(test.body))
			check(t, err)
			rows := program.TensorMap{ElementBytes: 2, Extents: []int{68, 20}, Strides: []int{256}, Box: []int{64, 8}, Swizzle: 128}
			k := program.Kernel{Name: "k", Tasks: 1, Threads: 256, Shared: 2048, TensorMaps: []program.TensorMap{rows}}
			expect(t, m.LaunchKernel(k, make([]byte, 20*256)), test.want)
		})
	}
	for text, want := range map[string]string{
		wrapHopper(resize("dec", 44)): "not a multiple of 8",
		wrap(resize("dec", 40)):       "the kernel needs .maxnreg",
	} {
		_, err := Parse(text)
		expect(t, err, want)
	}
}

func TestTensorMapRules(t *testing.T) {
	for want, spoil := range map[string]func(*program.TensorMap){
		"":                      func(*program.TensorMap) {},
		"6 axes":                func(m *program.TensorMap) { m.Extents = []int{1, 1, 1, 1, 1, 1} },
		"1 strides":             func(m *program.TensorMap) { m.Strides = m.Strides[1:] },
		"no type has 3":         func(m *program.TensorMap) { m.ElementBytes = 3 },
		"no swizzle has 16":     func(m *program.TensorMap) { m.Swizzle = 16 },
		"not aligned":           func(m *program.TensorMap) { m.Offset = 8 },
		"extents [60 0 ":        func(m *program.TensorMap) { m.Extents[1] = 0 },
		"4294967297]":           func(m *program.TensorMap) { m.Extents[2]++ },
		"box [32 257 1]":        func(m *program.TensorMap) { m.Box[1]++ },
		"no multiple of 16":     func(m *program.TensorMap) { m.Box[0] = 4 },
		"the swizzle only 64":   func(m *program.TensorMap) { m.Box[0] = 40 },
		"136 is not a multiple": func(m *program.TensorMap) { m.Strides[0] += 8 },
		"below 2^40":            func(m *program.TensorMap) { m.Strides[1] = 1 << 40 },
		"does not span":         func(m *program.TensorMap) { m.Strides[1] -= 16 },
	} {
		m := program.TensorMap{ElementBytes: 2, Extents: []int{60, 3, 1 << 32}, Strides: []int{128, 384}, Box: []int{32, 256, 1}, Swizzle: 64}
		spoil(&m)
		encoded, err := EncodeTensorMap(uint64(1<<40+m.Offset), m)
		expect(t, err, want)
		if address, decoded, err := DecodeTensorMap(encoded[:]); want == "" && (address != 1<<40 || fmt.Sprint(decoded) != fmt.Sprint(m)) {
			t.Errorf("%v decodes to %v at %#x: %v", m, decoded, address, err)
		}
	}
	_, _, err := DecodeTensorMap(make([]byte, TensorMapBytes))
	expect(t, err, "not encoded as one")
}
