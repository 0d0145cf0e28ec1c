package toolchain

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

const farAccesses = `define ptx_kernel void @far(i32 addrspace(1)* %p) {
  %near = getelementptr i32, i32 addrspace(1)* %p, i64 536870911
  %above = getelementptr i32, i32 addrspace(1)* %p, i64 536870912
  %below = getelementptr i32, i32 addrspace(1)* %p, i64 -536870913
  %x = load i32, i32 addrspace(1)* %near
  %y = load i32, i32 addrspace(1)* %above
  %sum = add i32 %x, %y
  store i32 %sum, i32 addrspace(1)* %below
  ret void
}`

func TestOffsetsOfAddressesFitIn32Bits(t *testing.T) {
	ptxas, err := FindPtxas()
	if err != nil {
		t.Skip(err)
	}
	eachLLVM(t, func(t *testing.T, l *LLVM) {
		if !l.Supports(sm80) {
			t.Skip("it has no NVPTX")
		}
		path := must(l.Build(t.Context(), sm80, []string{farAccesses}))(t)
		ptx := string(must(os.ReadFile(path))(t))
		for _, offset := range regexp.MustCompile(`\+(-?\d+)\]`).FindAllStringSubmatch(ptx, -1) {
			must(strconv.ParseInt(offset[1], 10, 32))(t)
		}
		for _, want := range []string{"+2147483644]", ", 2147483648;", ", -2147483652;"} {
			if !strings.Contains(ptx, want) {
				t.Errorf("the PTX has no %q:\n%s", want, ptx)
			}
		}
		if err := ptxas.Assemble(t.Context(), sm80.SM, path); err != nil {
			t.Error(err)
		}
	})
}
