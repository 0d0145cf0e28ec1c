// Package emit prints loop IR as LLVM IR, in a form that LLVM 14 to 22 all read. It decides nothing.
package emit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/llir/llvm/ir"
	"github.com/llir/llvm/ir/constant"
	"github.com/llir/llvm/ir/enum"
	"github.com/llir/llvm/ir/types"
	"github.com/llir/llvm/ir/value"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// ABI is how a target's kernels are called.
type ABI interface {
	// Triple is the target's LLVM triple.
	Triple() string
	// Declare adds a kernel's function to m, with one open block.
	Declare(m *ir.Module, k *loop.Kernel) Frame
}

// Frame is a function whose body is still to be printed.
type Frame struct {
	Func   *ir.Func
	Params []value.Value
	Arena  func(slot int) value.Value // a byte pointer to one of the kernel's buffers
	Local  value.Value                // a byte pointer to its local memory
}

// Module prints kernels as one LLVM module.
func Module(abi ABI, kernels []*loop.Kernel) string {
	m := ir.NewModule()
	m.TargetTriple = abi.Triple()
	declared := map[string]*ir.Func{}
	for _, k := range kernels {
		frame := abi.Declare(m, k)
		p := &printer{module: m, declared: declared, at: frame.Func.Blocks[0], live: liveValues(k.Body),
			values: map[*loop.Value]value.Value{}, carried: map[*loop.Value][]value.Value{}, pointers: map[*loop.Buffer]value.Value{}}
		for _, buffer := range k.Buffers {
			p.bind(buffer, frame)
		}
		for i, param := range k.Body.Params {
			p.values[param] = frame.Params[i]
		}
		p.block(k.Body)
		p.at.NewRet(nil)
	}
	return m.String()
}

// liveValues finds the ops that have an effect or that one depends on.
func liveValues(body *loop.Block) map[*loop.Value]bool {
	live := map[*loop.Value]bool{}
	var visit func(block *loop.Block) bool
	visit = func(block *loop.Block) (effects bool) {
		for _, v := range slices.Backward(block.Values) {
			effect := v.HasEffect()
			if v.Op == loop.For && (live[v] || hasEffects(v.Body)) || v.Op == loop.If {
				for _, yield := range v.Body.Yields {
					live[yield] = true
				}
				effect = visit(v.Body)
				effect = v.Else != nil && visit(v.Else) || effect
			}
			if live[v] = live[v] || effect; live[v] {
				for _, arg := range v.Args {
					live[arg] = true
				}
			}
			effects = effects || effect
		}
		return effects
	}
	visit(body)
	return live
}

func hasEffects(block *loop.Block) bool {
	return block != nil && slices.ContainsFunc(block.Values, func(v *loop.Value) bool {
		return v.HasEffect() || hasEffects(v.Body) || hasEffects(v.Else)
	})
}

type printer struct {
	module   *ir.Module
	declared map[string]*ir.Func
	at       *ir.Block
	live     map[*loop.Value]bool
	values   map[*loop.Value]value.Value
	carried  map[*loop.Value][]value.Value // what each loop, branch or piece of assembly leaves
	pointers map[*loop.Buffer]value.Value
}

func (p *printer) bind(buffer *loop.Buffer, frame Frame) {
	var bytes value.Value
	if buffer.Space == loop.Local {
		bytes = p.at.NewGetElementPtr(types.I8, frame.Local, i64(buffer.Slot))
	} else {
		bytes = frame.Arena(buffer.Slot)
	}
	p.pointers[buffer] = p.pointerTo(laneType(buffer.Kind), bytes)
}

func (p *printer) pointerTo(t types.Type, pointer value.Value) value.Value {
	from := pointer.Type().(*types.PointerType)
	if from.ElemType.Equal(t) {
		return pointer
	}
	return p.at.NewBitCast(pointer, &types.PointerType{ElemType: t, AddrSpace: from.AddrSpace})
}

func (p *printer) block(block *loop.Block) {
	for _, v := range block.Values {
		if !p.live[v] {
			continue
		}
		args := p.lookUp(v.Args)
		switch v.Op {
		case loop.For:
			p.loop(v, args)
		case loop.If:
			p.branch(v, args)
		case loop.Asm:
			p.carried[v] = p.asm(v, args)
		case loop.Start:
			p.values[v] = p.at.NewPtrToInt(p.pointers[v.Buffer], laneType(v.Kind))
		case loop.Result:
			p.values[v] = p.carried[v.Args[0]][v.Imm]
		case loop.Load, loop.Store, loop.Prefetch, loop.PointTo:
			p.values[v] = p.access(v, args)
		default:
			p.values[v] = p.compute(v, args)
		}
	}
}

func (p *printer) lookUp(values []*loop.Value) []value.Value {
	printed := make([]value.Value, len(values))
	for i, v := range values {
		printed[i] = p.values[v]
	}
	return printed
}

// follow starts a block that was made earlier, so that blocks stand in the order they run.
func (p *printer) follow(next *ir.Block) {
	f := p.at.Parent
	next.Parent, f.Blocks, p.at = f, append(f.Blocks, next), next
}

// loop tests at the bottom, after one test on the way in unless the bounds are constants.
func (p *printer) loop(v *loop.Value, args []value.Value) {
	before, body, after := p.at, ir.NewBlock(""), ir.NewBlock("")
	begin, end := v.Args[0], v.Args[1]
	mayBeEmpty := begin.Op != loop.Const || end.Op != loop.Const || begin.Imm >= end.Imm
	if mayBeEmpty {
		before.NewCondBr(before.NewICmp(enum.IPredSLT, args[0], args[1]), body, after)
	} else {
		before.NewBr(body)
	}

	p.follow(body)
	first := append([]value.Value{args[0]}, args[2:]...)
	phis := make([]*ir.InstPhi, len(first))
	for i, param := range v.Body.Params {
		phis[i] = body.NewPhi(ir.NewIncoming(first[i], before))
		p.values[param] = phis[i]
	}
	p.block(v.Body)
	latch, counter := p.at, p.at.NewAdd(phis[0], scalar(begin.Kind, v.Imm))
	counter.OverflowFlags = []enum.OverflowFlag{enum.OverflowFlagNSW}
	last := p.lookUp(v.Body.Yields)
	for i, next := range append([]value.Value{counter}, last...) {
		phis[i].Incs = append(phis[i].Incs, ir.NewIncoming(next, latch))
	}
	latch.NewCondBr(latch.NewICmp(enum.IPredSLT, counter, args[1]), body, after)

	p.follow(after)
	for i := 0; mayBeEmpty && i < len(last); i++ {
		last[i] = after.NewPhi(ir.NewIncoming(first[1+i], before), ir.NewIncoming(last[i], latch))
	}
	p.carried[v] = last
}

func (p *printer) branch(v *loop.Value, args []value.Value) {
	before, after := p.at, ir.NewBlock("")
	arm := func(block *loop.Block) *ir.Block {
		if block == nil {
			return after
		}
		start := ir.NewBlock("")
		p.follow(start)
		p.block(block)
		p.at.NewBr(after)
		return start
	}
	then := arm(v.Body)
	taken := p.at
	before.NewCondBr(args[0], then, arm(v.Else))
	p.follow(after)
	for i, changed := range p.lookUp(v.Body.Yields) {
		p.carried[v] = append(p.carried[v], after.NewPhi(ir.NewIncoming(changed, taken), ir.NewIncoming(args[1+i], before)))
	}
}

func (p *printer) access(v *loop.Value, args []value.Value) value.Value {
	lane, align := laneType(v.Buffer.Kind), ir.Align(v.Align)
	address := func(t types.Type, base value.Value) value.Value {
		pointer := p.at.NewGetElementPtr(lane, p.pointers[v.Buffer], base)
		if v.Imm != 0 {
			pointer = p.at.NewGetElementPtr(lane, pointer, i64(int(v.Imm)))
		}
		return p.pointerTo(t, pointer)
	}
	load := func(t types.Type, base value.Value) value.Value {
		loaded := p.at.NewLoad(t, address(t, base))
		loaded.Align = align
		return loaded
	}
	switch {
	case v.Op == loop.PointTo:
		return address(types.I8, args[0])
	case v.Op == loop.Prefetch:
		const read, secondLevel, data = 0, 2, 1
		return p.call("llvm.prefetch.p0i8", types.Void, address(types.I8, args[0]), i32(read), i32(secondLevel), i32(data))
	case v.Op == loop.Store:
		p.at.NewStore(args[1], address(args[1].Type(), args[0])).Align = align
		return nil
	case v.Args[0].Lanes == 1:
		return load(llvmType(v.Type), args[0])
	}
	var gathered value.Value = constant.NewUndef(llvmType(v.Type))
	for i := range v.Lanes {
		gathered = p.at.NewInsertElement(gathered, load(lane, p.at.NewExtractElement(args[0], i32(i))), i32(i))
	}
	return gathered
}

func (p *printer) intrinsic(v *loop.Value, args []value.Value) value.Value {
	name := v.Name
	if strings.HasSuffix(name, ".") {
		if v.Lanes > 1 {
			name += fmt.Sprint("v", v.Lanes)
		}
		name += "f32"
	}
	call := p.call(name, llvmType(v.Type), args...)
	if v.Collective {
		call.FuncAttrs = append(call.FuncAttrs, enum.FuncAttrConvergent)
	}
	return call
}

func (p *printer) call(name string, result types.Type, args ...value.Value) *ir.InstCall {
	if p.declared[name] == nil {
		params := make([]*ir.Param, len(args))
		for i, arg := range args {
			params[i] = ir.NewParam("", arg.Type())
		}
		p.declared[name] = p.module.NewFunc(name, result, params...)
	}
	return p.at.NewCall(p.declared[name], args...)
}
