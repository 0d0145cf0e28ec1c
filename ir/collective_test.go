package ir_test

import (
	"fmt"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func TestAllToAllIsHeldToItsGroup(t *testing.T) {
	const module = `dscc 2
mesh ["expert" = 3]
buffer @x : f32[6,2]
buffer @blocks : bool[3,2]
buffer @three : i32[3]
buffer @two : i32[2]
func @f {
  %%x = load buffer @x
  %%blocks = load buffer @blocks
  %%three = load buffer @three
  %%two = load buffer @two
  %%start = %s group="world"
  %%done = wait %%start
  %%y = result %%done index=%d
}`
	for _, c := range []struct {
		op    string
		index int
		want  string
	}{
		{"all_to_all %blocks", 0, ""},
		{"all_to_all %x", 0, "must have the 3 ranks"},
		{"ragged_all_to_all %x, %three, %three shapes=[[18,2]]", 0, ""},
		{"ragged_all_to_all %x, %three, %three shapes=[[18,2]]", 1, "has no result 1"},
		{"ragged_all_to_all %x, %two, %two shapes=[[18,2]]", 0, "must have the 3 ranks"},
		{"ragged_all_to_all %x, %three, %two shapes=[[18,2]]", 0, "two vectors of i32"},
		{"ragged_all_to_all %x, %three, %three shapes=[[18,3]]", 0, "one shape with such rows"},
		{"ragged_all_to_all %x, %three, %three", 0, "one shape with such rows"},
	} {
		if text := fmt.Sprintf(module, c.op, c.index); c.want == "" {
			checkRoundTrip(t, parse(t, text))
		} else {
			_, err := ir.Parse(text)
			wantError(t, err, c.want)
		}
	}
}
