package ptxsim

import (
	"strings"
	"testing"
)

// wrap makes a kernel k of body, which starts on line 20. There, %x and %y point to the buffers, %own to
// the thread's word of x and %cell to its word of s. Thread 0 alone has %first, and thread 1 alone has %second.
func wrap(body string) string {
	return `.version 7.6
.target sm_80
.address_size 64
.visible .entry k(.param .u64 x, .param .u64 y) .maxntid 128, 1, 1 {
	.reg .pred %p, %first, %second;
	.reg .b16 %h<2>;
	.reg .b32 %r<4>, %t, %b, %cell;
	.reg .b64 %d, %x, %y, %own;
	.shared .align 4 .b8 s[256];
	ld.param.u64 %x, [x];
	ld.param.u64 %y, [y];
	mov.u32 %t, %tid.x;
	mov.u32 %b, %ctaid.x;
	mad.wide.u32 %own, %t, 4, %x;
	mov.u32 %cell, s;
	mad.lo.u32 %cell, %t, 4, %cell;
	setp.eq.u32 %first, %t, 0; // a comment
	setp.eq.u32 %second, %t, 1; /* and
	another */
` + body + "\n}"
}

// expect checks that err has the text want, or is nil if want is empty.
func expect(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want %q", err, want)
	}
}

func TestTraps(t *testing.T) {
	const (
		readX, writeX = " ld.global.u32 %r0, [%x];", " st.global.u32 [%x], %t;"
		readS, writeS = " ld.shared.u32 %r0, [s];", " st.shared.u32 [s], %t;"
		sync, shuffle = " bar.sync 0;", " shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;"
		first, second = " @%first", " @%second"
		block         = " setp.eq.u32 %p, %b, 0;"
		fetch, commit = " cp.async.ca.shared.global [%cell], [%own], 4;", " cp.async.commit_group;"
		wait0, wait1  = " cp.async.wait_group 0;", " cp.async.wait_group 1;"
		matrix        = " ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, "
	)
	tests := []struct {
		name            string
		blocks, threads int
		body, want      string
	}{
		{"last word", 1, 64, "st.global.u32 [%own], 1;", ""},
		{"past the end", 1, 65, "st.global.u32 [%own], 1;",
			"kernel k, thread 64 of block 0, at line 20 (st.global.u32): out of bounds: 4 bytes at offset 256 of argument 0, which has 256"},
		{"before the start", 1, 1, "ld.global.u8 %h0, [%y+-1];", "at offset -1 of argument 1"},
		{"past shared", 1, 65, "st.shared.u32 [%cell], 1;", "at offset 256 of s"},
		{"past local", 1, 2, ".local .b32 l[2]; st.local.u32 [l+8], 1;", "at offset 8 of l"},
		{"null", 1, 1, "mov.u64 %d, 0; ld.u32 %r0, [%d];", "in no buffer"},
		{"unset pointer", 1, 1, "ld.global.u32 %r0, [%d];", "in no buffer"},
		{"guarded", 1, 1, "@!%first ld.global.u32 %r0, [%d];", ""},
		{"misaligned", 1, 1, "ld.global.u32 %r0, [%x+2];", "misaligned"},
		{"misaligned vector", 1, 1, "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%x+8];", "misaligned"},
		{"under-aligned variable", 1, 1, "st.shared.v2.u32 [s], {%t, %t};", "misaligned"},
		{"wrong space", 1, 1, "ld.shared.u32 %r0, [%x];", "wrong state space"},
		{"read-only", 1, 1, "st.param.u64 [x], %y;", "read-only"},

		{"shared, ordered", 2, 64, first + writeS + sync + readS + sync + second + writeS, ""},
		{"shared, read after write", 1, 64, first + writeS + readS, "race on shared memory at offset 0 of s: this thread reads what thread 0 of block 0 writes"},
		{"shared, write after read", 1, 64, first + writeS + sync + readS + first + writeS, "race on shared"},
		{"shared, two writes", 1, 2, writeS, "write different values"},
		{"uninitialised", 1, 1, readS, "uninitialised"},
		{"half initialised", 1, 1, "st.shared.u16 [s], %h0;" + readS, "uninitialised: nothing has written offset 2"},
		{"initialised by another block", 2, 1, block + " @%p" + writeS + readS, "block 1, at line 20 (ld.shared.u32): uninitialised"},

		{"global, reads", 2, 64, readX, ""},
		{"global, own word", 1, 64, "ld.global.u32 %r0, [%own]; st.global.u32 [%own], %t;", ""},
		{"global, own byte", 1, 64, "mad.wide.u32 %d, %t, 1, %x; ld.global.u8 %h0, [%d]; st.global.u8 [%d], %t;", ""},
		{"global, equal writes", 2, 64, "st.global.u32 [%x], 7;", ""},
		{"global, equal writes and a read", 1, 2, "st.global.u32 [%x], 7;" + second + readX, "reads what thread 0"},
		{"global, two writes", 1, 2, writeX, "race on global memory at offset 0 of argument 0"},
		{"global, write after read", 1, 2, readX + second + writeX, "writes what thread 0 of block 0 reads"},
		{"global, byte of a word", 1, 2, first + writeX + second + " ld.global.u8 %h0, [%x+3];", "race on global memory at offset 3"},
		{"global, barrier", 1, 64, readX + sync + first + writeX + " barrier.sync 0;" + readX, ""},
		{"global, shuffle", 1, 32, readX + shuffle + first + writeX, ""},
		{"global, warp barrier", 1, 32, first + writeX + " bar.warp.sync -1;" + readX, ""},
		{"global, after the shuffle", 1, 32, shuffle + readX + second + writeX, "race on global"},
		{"global, shuffle in two warps", 1, 64, readX + shuffle + first + writeX, "race on global"},
		{"global, shuffle in half a warp", 1, 32, readX + " setp.lt.u32 %p, %t, 16; @%p shfl.sync.bfly.b32 %r1, %t, 1, 31, 0xFFFF;" + first + writeX, "race on global"},
		{"global, barrier in two blocks", 2, 1, block + " @%p" + readX + sync + " @!%p" + writeX, "writes what thread 0 of block 0 reads"},
		{"non-coherent", 1, 1, writeX + " ld.global.nc.u32 %r0, [%x];", "non-coherent"},

		{"barrier after exit", 1, 64, second + " ret;" + sync, "divergent barrier: thread 1 is at line 20 (ret)"},
		{"two barriers", 1, 2, first + sync + second + sync, "divergent barrier"},
		{"two unaligned barriers", 1, 2, first + " barrier.sync 0;" + second + " barrier.sync 0;", ""},
		{"two barrier numbers", 1, 2, "barrier.sync %t;", "divergent barrier"},
		{"shuffle and barrier", 1, 32, second + sync + shuffle, "divergent warp: thread 1"},
		{"shuffle after exit", 1, 32, second + " ret;" + shuffle, "lane 0 reads lane 1"},
		{"shuffle in a short warp", 1, 33, shuffle, "lane 0 reads lane 1"},
		{"outside the mask", 1, 2, "shfl.sync.idx.b32 %r0, %t, 0, 31, 1;", "leaves this thread out"},
		{"whole warp exits", 1, 64, "setp.ge.u32 %p, %t, 32; @%p ret;" + shuffle, ""},

		{"copy, waited for", 1, 64, fetch + commit + commit + wait1 + sync + readS, ""},
		{"copy, all waited for", 1, 1, fetch + " cp.async.wait_all;" + readS, ""},
		{"copy, no wait", 1, 1, fetch + commit + sync + readS, "not waited for"},
		{"copy, no commit", 1, 1, fetch + wait0 + readS, "not waited for"},
		{"copy, latest group", 1, 1, fetch + commit + wait1 + readS, "not waited for"},
		{"copy, overwritten", 1, 1, fetch + writeS, "not waited for"},
		{"copy, barrier before the wait", 1, 64, fetch + commit + sync + wait0 + readS, "not waited for"},
		{"copy, no barrier after the wait", 1, 64, fetch + commit + wait0 + readS, "race on shared"},
		{"copy, over what is read", 1, 2, "st.shared.u32 [%cell], 1;" + sync + " ld.shared.u32 %r0, [s+4];" + second + fetch, "writes what thread 0"},
		{"copy, of nothing", 1, 1, "cp.async.ca.shared.global [s], [%d], 4, 0; cp.async.wait_all;", ""},
		{"copy, in flight at the end", 1, 1, fetch + commit, "the block exits with a copy"},
		{"copy, past the end", 1, 1, "cp.async.ca.shared.global [s], [%x+256], 4, 2;", "out of bounds"},
		{"copy, misaligned", 1, 1, "cp.async.ca.shared.global [s], [%x+2], 4, 2;", "misaligned"},
		{"ldmatrix, misaligned", 1, 32, matrix + "[s];", "misaligned"},
		{"ldmatrix, uninitialised", 1, 32, matrix + "[s+12];", "uninitialised"},
		{"ldmatrix, no barrier", 1, 32, "st.shared.u32 [%cell], 1;" + matrix + "[s+12];", "race on shared"},
		{"ldmatrix, part of a warp", 1, 32, second + " ret;" + matrix + "[s+12];", "lane 1 takes no part"},

		{"division by zero", 1, 1, "rem.u32 %r0, 1, %t;", "division by zero"},
		{"trap", 1, 1, "trap;", "trapped"},
		{"endless loop", 1, 1, "again: bra.uni again;", "endless loop"},
		{"too many threads", 1, 129, "", "at most 128 threads"},
		{"no blocks", 0, 1, "", "cannot launch"},
		{"too much shared", 1, 1, ".shared .b8 big[49152]; mov.u32 %r0, big;", "static shared memory"},
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			m, err := Parse(wrap(test.body))
			check(t, err)
			expect(t, m.Launch("k", Grid{test.blocks, test.threads, 0}, make([]byte, 256), make([]byte, 256)), test.want)
		})
	}
}

func TestWarpGroupTraps(t *testing.T) {
	const (
		// Each thread fills 64 bytes of a 64 × 128-byte matrix, which %d describes.
		fill = `.shared .align 1024 .b8 tile[]; .reg .b32 %sum<4>; mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 64, %r0;
			st.shared.v2.u64 [%r0], {0, 0}; st.shared.v2.u64 [%r0+16], {0, 0};
			st.shared.v2.u64 [%r0+32], {0, 0}; st.shared.v2.u64 [%r0+48], {0, 0}; mov.u64 %d, 0x4000004000000000;`
		proxy, sync, fence = " fence.proxy.async;", " bar.sync 0;", " wgmma.fence.sync.aligned;"
		multiply           = " wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%sum0, %sum1, %sum2, %sum3}, %d, %d, 0, 1, 1, 0, 0;"
		commit, wait       = " wgmma.commit_group.sync.aligned;", " wgmma.wait_group.sync.aligned 0;"
		use, overwrite     = " st.global.u32 [%own], %sum3;", " @%first st.shared.u32 [tile], 1;"
		start              = proxy + sync + fence + multiply
		fromRegisters      = proxy + sync + fence +
			" wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%sum0, %sum1, %sum2, %sum3}, {%r1, %r1, %r1, %r1}, %d, 0, 1, 1, 0;"
	)
	for body, want := range map[string]string{
		start + multiply + commit + wait + use + sync + overwrite: "",
		fromRegisters + commit + wait + " mov.u32 %r1, 0;":        "",
		fromRegisters + commit + " mov.u32 %r1, 0;":               "not waited for: a wgmma is still using one",

		start + commit + use:                             "not waited for: a wgmma is still using one",
		start + wait + use:                               "not waited for: a wgmma is still using one",
		start + commit + sync + overwrite:                "still using offset 0 of tile",
		start + commit + wait + overwrite:                "still using offset 0 of tile",
		start + commit + wait + use + multiply:           "no wgmma.fence",
		proxy + sync + multiply:                          "no wgmma.fence",
		sync + fence + multiply:                          "no fence.proxy.async",
		proxy + fence + multiply:                         "race on shared",
		"add.u64 %d, %d, 64;" + start:                    "out of bounds",
		"@%second add.u64 %d, %d, 2;" + start:            "other descriptors",
		start + "setp.lt.u32 %p, %t, 32; @%p" + multiply: "divergent warpgroup",
	} {
		m, err := Parse(wrap(fill + body))
		check(t, err)
		expect(t, m.Run("k", Grid{1, 128, 8192}, make([]byte, 512), []byte{}), want)
	}
}

func TestOverlappingBuffers(t *testing.T) {
	m, err := Parse(wrap("mad.wide.u32 %d, %t, 4, %y; ld.global.u32 %r0, [%own]; st.global.u32 [%d], %r0;"))
	check(t, err)
	arena := make([]byte, 4096)
	for shift, want := range map[int]string{0: "", 1: "race on global", 4: "race on global", 255: "race on global", 256: ""} {
		expect(t, m.Launch("k", Grid{1, 64, 0}, arena[:2048], arena[shift:]), want)
	}
}

func TestBadLaunches(t *testing.T) {
	m, err := Parse(wrap(""))
	check(t, err)
	expect(t, m.Launch("k", Grid{1, 1, 0}, nil, nil), "")
	expect(t, m.Launch("k", Grid{1, 1, 164 << 10}, nil, nil), "bytes of dynamic shared memory")
	expect(t, m.Launch("other", Grid{1, 1, 0}), `no kernel "other"`)
	expect(t, m.Launch("k", Grid{1, 1, 0}, nil), "takes 2 arguments, not 1")
	expect(t, m.Run("k", Grid{1, 1, 0}, uint64(0), float32(1)), "argument 1 is a float32")
	expect(t, parseFile(t, softmaxWitness).Launch("softmax", Grid{1, 64, 0}), "exactly 128 threads")
}

func TestParseErrors(t *testing.T) {
	for body, want := range map[string]string{
		"ret; wibble.u32 %r0;":                  "PTX line 20: unknown instruction wibble.u32",
		"add.rz.f32 %r0, %r1, %r2;":             "add.rz.f32: the modifier .rz is not supported",
		"add.cc.u32 %r0, %r1, %r2;":             "the modifier .cc",
		"add.f64 %d, %d, %d;":                   "type is not supported",
		"add.tf32 %r0, %r0, %r0;":               "no type that is supported",
		"mul.u32 %r0, %r1, %r2;":                "needs one of .lo .hi .wide",
		"add.u32 %r0, %r1;":                     "too few operands",
		"bar.sync 0, 32, 1;":                    "too many operands",
		"add.f32 %r0, %r1, 1;":                  "integer stands for a float",
		"setp.eq.u32 %p|%first, %r0, 0;":        "not a plain register",
		"mov.u32 %r4, 0;":                       `"%r4" is not a declared register`,
		"{ .reg .b32 tmp; } mov.u32 tmp, 0;":    `"tmp" is not a declared register`,
		"ld.global.v2.u32 %r0, [%x];":           "needs 2 values",
		"ld.global.u32 %r0, [%x+2147483648];":   "does not fit in 32 signed bits",
		"bra nowhere;":                          "label nowhere is not defined",
		"here: here: ret;":                      "defined twice",
		"mov.u32 %r0, 0d3FF0000000000000; ret;": "where a number should be",
	} {
		_, err := Parse(wrap(body))
		expect(t, err, want)
	}
}

func TestTruncatedTextIsAnError(t *testing.T) {
	text := wrap("ld.global.v2.u32 {%r0, _}, [%x+-4];")
	for n := strings.Index(text, " k("); n < len(text); n++ {
		if _, err := Parse(text[:n]); err == nil {
			t.Errorf("the first %d bytes parse", n)
		}
	}
}
