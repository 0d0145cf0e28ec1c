package driver

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

const (
	programFact = "the hash of the compiled model" // it follows from the rest, so it is named only if nothing else differs
	targetFact  = "the target"
	llvmFact    = "LLVM"
)

// facts is all that the processes of a job must agree on, by name. The weights are not among them: rank 0's count.
func (p *Program) facts(o RunOptions) (map[string]string, error) {
	config, err := json.Marshal(p.config)
	if err != nil {
		return nil, err
	}
	layout, hash := *p.layout, sha256.New()
	layout.Settings = program.Settings{} // the config has them
	if err := json.NewEncoder(hash).Encode(layout); err != nil {
		return nil, err
	}
	hash.Write([]byte(p.final.Outline()))
	for _, g := range p.globals() {
		if g.Role == ir.Constant && g.Init != nil {
			hash.Write(g.Literal().Data)
		}
	}
	facts := map[string]string{programFact: fmt.Sprintf("%.8x", hash.Sum(nil)), targetFact: p.Target().String(), "--seed": fmt.Sprint(o.Seed)}
	flatten("", config, facts)
	maps.Copy(facts, o.Same)
	return facts, nil
}

// compareFacts returns on each rank only when all are known to have rank 0's facts. One that has not says how they differ.
func compareFacts(ctx context.Context, group collective.Group, own map[string]string) error {
	text, err := json.Marshal(own)
	if err == nil {
		text, err = broadcastBytes(ctx, group, text)
	}
	var first map[string]string
	if err := cmp.Or(err, json.Unmarshal(text, &first)); err != nil {
		return err
	}
	if differences := differences(first, own); differences != nil {
		fix := "give every process the same files and flags"
		if first[targetFact] != own[targetFact] || first[llvmFact] != own[llvmFact] {
			fix = "on unlike machines, run a folder from dscc compile, with a --target that they all have"
		}
		return badinput.Errorf("this is not rank 0's job: %s; %s", strings.Join(differences, ", "), fix)
	}
	return exchange(ctx, group, &collective.Call{})
}

func differences(first, own map[string]string) (list []string) {
	const most = 5
	names := slices.DeleteFunc(asSet(slices.AppendSeq(slices.Collect(maps.Keys(first)), maps.Keys(own))),
		func(name string) bool { return first[name] == own[name] })
	if len(names) > 1 {
		names = slices.DeleteFunc(names, func(name string) bool { return name == programFact })
	}
	for i, name := range names {
		if i == most {
			return append(list, fmt.Sprintf("and %d more", len(names)-most))
		}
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
