package doctor

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func TestModelsHaveEveryKindOfKernel(t *testing.T) {
	has := map[string]bool{}
	for _, m := range Models {
		p, err := m.Compile("sm_90a")
		if err != nil {
			t.Fatalf("%s: %v", m.Name, err)
		}
		for _, kernel := range p.Final().Kernels {
			has[kernel.Nest.String()] = true
			for _, v := range kernel.Values {
				if has[v.Op.String()], has[v.DType.String()] = true, true; v.Op == ir.OpMatMul {
					has[fmt.Sprint(kernel.Nest, "/", v.Args[0].DType, v.Grouped)] = true
				}
			}
		}
	}
	for kind := range strings.FieldsSeq(`map rows scatter random window gather nf4 matmul/f32 matmul/bf16 matmul/f16 matmul/e4m3 matmul/e5m2
		matmul/bf16rows matmul/bf16depth chain/f32 chain/bf16 chain/f16`) {
		if !has[kind] {
			t.Errorf("no kernel has %s", kind)
		}
	}
}
