package interp

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestARankAloneKeepsTheRowsThatItSendsItself(t *testing.T) {
	module := func(rows int) string {
		return fmt.Sprintf(`output @y : f32[4,2]
func @f {
  %%x = const : f32[3,2] = [1, 2, 3, 4, 5, 6]
  %%rows = const : i32[1] = [%d]
  %%start = ragged_all_to_all %%x, %%rows, %%rows group="world" shapes=[[4,2]]
  %%done = wait %%start
  %%y = result %%done index=0
  store output @y %%y
}`, rows)
	}
	s, m := State{}, parse(t, module(2))
	if run(t, s, m); !slices.Equal(s[m.Globals[0]].Floats(), []float64{1, 2, 3, 4, 0, 0, 0, 0}) {
		t.Errorf("got %v", s[m.Globals[0]].Floats())
	}
	if err := s.Run(parse(t, module(4)), "f"); err == nil || !strings.Contains(err.Error(), "sends 4 rows of f32[3,2]") {
		t.Errorf("got %v", err)
	}
}
