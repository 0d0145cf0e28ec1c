package launch

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// Facts is what the processes of a job must agree on, by the names that messages use.
type Facts map[string]string

// These facts get special treatment in a message.
const (
	ProgramFact = "the hash of the compiled model" // it follows from the rest, so it is named only if nothing else differs
	TargetFact  = "the target"
	LLVMFact    = "LLVM"
)

// Agree returns on each rank only when all are known to have rank 0's facts. A rank with other facts reports the differences.
func Agree(ctx context.Context, group collective.Group, own Facts) error {
	text, err := json.Marshal(own)
	if err == nil {
		text, err = broadcastBytes(ctx, group, text)
	}
	var first Facts
	if err := cmp.Or(err, json.Unmarshal(text, &first)); err != nil {
		return err
	}
	if differences := differences(first, own); differences != nil {
		fix := "give every process the same files and flags"
		if first[TargetFact] != own[TargetFact] || first[LLVMFact] != own[LLVMFact] {
			fix = fmt.Sprintf("on unlike machines, run a folder from dscc compile, with a %v that they all have", option.Target)
		}
		return badinput.Errorf("this is not rank 0's job: %s; %s", show.List(differences), fix)
	}
	return exchange(ctx, group, &collective.Call{})
}

func differences(first, own Facts) (list []string) {
	names := slices.AppendSeq(slices.Collect(maps.Keys(first)), maps.Keys(own))
	slices.Sort(names)
	names = slices.DeleteFunc(slices.Compact(names), func(name string) bool { return first[name] == own[name] })
	if len(names) > 1 {
		names = slices.DeleteFunc(names, func(name string) bool { return name == ProgramFact })
	}
	for _, name := range names {
		list = append(list, fmt.Sprintf("%s is %s there and %s here", name, cmp.Or(first[name], "absent"), cmp.Or(own[name], "absent")))
	}
	return list
}

// broadcastBytes returns rank 0's data, whatever the length of the others'.
func broadcastBytes(ctx context.Context, group collective.Group, data []byte) ([]byte, error) {
	length := ir.TensorOf(ir.TypeOf(ir.I64), len(data))
	if err := exchange(ctx, group, &collective.Call{Kind: collective.Broadcast, DType: ir.I64, In: [][]byte{length.Data}}); err != nil {
		return nil, err
	}
	words := ir.NewTensor(ir.TypeOf(ir.I32, int(length.Int(0))/ir.I32.Size()+1))
	copy(words.Data, data)
	err := exchange(ctx, group, &collective.Call{Kind: collective.Broadcast, DType: ir.I32, In: [][]byte{words.Data}})
	return words.Data[:length.Int(0)], err
}
