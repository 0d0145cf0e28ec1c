package ptxsim

import (
	"encoding/binary"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func encode[T any](t testing.TB, values []T) []byte {
	data, err := binary.Append(nil, binary.LittleEndian, values)
	check(t, err)
	return data
}

func decode[T float32 | uint32](t testing.TB, data []byte) []T {
	values := make([]T, len(data)/4)
	_, err := binary.Decode(data, binary.LittleEndian, values)
	check(t, err)
	return values
}

// In blockSum, each of 64 threads adds up three vectors, and all of them get the total of the block.
// In lookup, thread i stores the ith prime in a local array, through a computed index, and reads it back.
const cooperative = `
@partial = internal addrspace(3) global [2 x float] undef, align 4
@primes = internal addrspace(1) constant [4 x i32] [i32 2, i32 3, i32 5, i32 7], align 4

define ptx_kernel void @blockSum(<4 x float> addrspace(1)* noalias readonly %x, <2 x float> addrspace(1)* noalias %y) {
entry:
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %width = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  %first = mul i32 %block, %width
  %id = add i32 %first, %tid
  %start = mul i32 %id, 3
  %end = add i32 %start, 3
  br label %gather
gather:
  %i = phi i32 [%start, %entry], [%next, %gather]
  %sum = phi <4 x float> [zeroinitializer, %entry], [%more, %gather]
  %p = getelementptr <4 x float>, <4 x float> addrspace(1)* %x, i32 %i
  %v = load <4 x float>, <4 x float> addrspace(1)* %p, align 16
  %more = fadd <4 x float> %sum, %v
  %next = add i32 %i, 1
  %done = icmp eq i32 %next, %end
  br i1 %done, label %fold, label %gather
fold:
  %own = call float @llvm.vector.reduce.fadd.v4f32(float 0.0, <4 x float> %more)
  br label %butterfly
butterfly:
  %distance = phi i32 [16, %fold], [%half, %butterfly]
  %mine = phi float [%own, %fold], [%both, %butterfly]
  %theirs = call float @llvm.nvvm.shfl.sync.bfly.f32(i32 -1, float %mine, i32 %distance, i32 31)
  %both = fadd float %mine, %theirs
  %half = lshr i32 %distance, 1
  %reduced = icmp eq i32 %half, 0
  br i1 %reduced, label %elect, label %butterfly
elect:
  %lane = and i32 %tid, 31
  %leads = icmp eq i32 %lane, 0
  br i1 %leads, label %publish, label %meet
publish:
  %warp = lshr i32 %tid, 5
  %slot = getelementptr [2 x float], [2 x float] addrspace(3)* @partial, i32 0, i32 %warp
  store float %both, float addrspace(3)* %slot
  br label %meet
meet:
  call void @llvm.nvvm.barrier0()
  %a = load float, float addrspace(3)* getelementptr ([2 x float], [2 x float] addrspace(3)* @partial, i32 0, i32 0)
  %b = load float, float addrspace(3)* getelementptr ([2 x float], [2 x float] addrspace(3)* @partial, i32 0, i32 1)
  %total = fadd float %a, %b
  %fifth = call float @llvm.nvvm.shfl.sync.idx.f32(i32 -1, float %own, i32 5, i32 31)
  %one = insertelement <2 x float> undef, float %total, i32 0
  %two = insertelement <2 x float> %one, float %fifth, i32 1
  %q = getelementptr <2 x float>, <2 x float> addrspace(1)* %y, i32 %id
  store <2 x float> %two, <2 x float> addrspace(1)* %q, align 8
  ret void
}

define ptx_kernel void @lookup(i32* %y) {
  %array = alloca [4 x i32]
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %p = getelementptr [4 x i32], [4 x i32] addrspace(1)* @primes, i32 0, i32 %tid
  %prime = load i32, i32 addrspace(1)* %p
  %slot = getelementptr [4 x i32], [4 x i32]* %array, i32 0, i32 %block
  store volatile i32 %prime, i32* %slot
  call void @llvm.nvvm.barrier0()
  %back = load volatile i32, i32* %slot
  %q = getelementptr i32, i32* %y, i32 %tid
  store i32 %back, i32* %q
  ret void
}

declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare void @llvm.nvvm.barrier0()
declare float @llvm.nvvm.shfl.sync.bfly.f32(i32, float, i32, i32)
declare float @llvm.nvvm.shfl.sync.idx.f32(i32, float, i32, i32)
declare float @llvm.vector.reduce.fadd.v4f32(float, <4 x float>)
`

func TestCooperativeKernels(t *testing.T) {
	const blocks, threads, perThread = 3, 64, 12
	x := make([]float32, blocks*threads*perThread)
	for i := range x {
		x[i] = float32(i * i % 101)
	}
	sum := func(first, count int) (total float32) {
		for _, v := range x[first*perThread:][:count*perThread] {
			total += v
		}
		return total
	}
	var want []float32
	for id := range blocks * threads {
		want = append(want, sum(id/threads*threads, threads), sum(id/warpSize*warpSize+5, 1))
	}
	eachLLVM(t, cooperative, func(t *testing.T, m *Module) {
		y := make([]byte, 4*len(want))
		check(t, m.Launch("blockSum", Grid{blocks, threads, 0}, encode(t, x), y))
		if diff := cmp.Diff(want, decode[float32](t, y)); diff != "" {
			t.Error(diff)
		}
		check(t, m.Launch("lookup", Grid{1, 4, 0}, y))
		if diff := cmp.Diff([]uint32{2, 3, 5, 7}, decode[uint32](t, y[:16])); diff != "" {
			t.Error(diff)
		}
	})
}
