package passes

import (
	"crypto/sha256"
	"fmt"

	"github.com/dscc-dev/dscc/ir"
)

// addOrderCheck adds @check_order, which runs before the first forward pass. For each FSDP unit, the
// ranks exchange a count and a digest of its parameters. The runtime compares them, so ranks that run
// different programs get an error and not each other's weights. The digest covers @forward too, since
// the order of the gathers is not settled yet, and follows from it.
func addOrderCheck(c *compilation) {
	if c.Strategy.Units == nil || !c.Strategy.Units.CheckOrder || c.Strategy.Ranks == 1 {
		return
	}
	var units []string
	contents := map[string][]string{}
	for _, v := range c.Func(forwardFunc).Values {
		if p := c.paramOf(v); p != nil {
			if contents[p.Unit] == nil {
				units = append(units, p.Unit)
			}
			contents[p.Unit] = append(contents[p.Unit], fmt.Sprint(p, p.WholeType()))
		}
	}
	b, pair := c.NewFunc(checkOrderFunc), ir.TypeOf(ir.I32, 2)
	exchanges := 0
	exchange := func(what string, own *ir.Tensor) {
		all := b.AllGather(statisticOver(ir.World), b.Const(own), ir.Shape{c.Strategy.Ranks, 2})
		rows := c.Declare(ir.Control, fmt.Sprint("order.", exchanges), all.Type)
		rows.Kind, rows.Message = ir.Agreed, what
		b.Store(rows, all)
		exchanges++
	}
	forward := sha256.Sum256([]byte(c.Func(forwardFunc).String()))
	for _, unit := range units {
		digest := sha256.Sum256(fmt.Append(nil, unit, contents[unit], forward))
		exchange(fmt.Sprintf("the number of units, or of parameters in unit %q", unit), ir.TensorOf(pair, len(units), len(contents[unit])))
		exchange(fmt.Sprintf("the parameters of unit %q, or the forward pass that uses them", unit), &ir.Tensor{Type: pair, Data: digest[:pair.Bytes()]})
	}
}
