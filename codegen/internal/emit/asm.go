package emit

import (
	"github.com/llir/llvm/ir"
	"github.com/llir/llvm/ir/enum"
	"github.com/llir/llvm/ir/types"
	"github.com/llir/llvm/ir/value"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// asm prints inline assembly, and returns its results.
func (p *printer) asm(v *loop.Value, args []value.Value) (results []value.Value) {
	result := laneType(v.Kind)
	if v.Lanes > 1 {
		fields := &types.StructType{}
		for range v.Lanes {
			fields.Fields = append(fields.Fields, result)
		}
		result = fields
	}
	signature := types.NewFunc(result)
	for _, arg := range args {
		signature.Params = append(signature.Params, arg.Type())
	}
	text := ir.NewInlineAsm(types.NewPointer(signature), v.Name, v.Constraints)
	call := p.at.NewCall(text, args...)
	if v.Collective {
		text.SideEffect, call.FuncAttrs = true, append(call.FuncAttrs, enum.FuncAttrConvergent)
	}
	if v.Lanes <= 1 {
		return []value.Value{call}
	}
	for i := range v.Lanes {
		results = append(results, p.at.NewExtractValue(call, uint64(i)))
	}
	return results
}
