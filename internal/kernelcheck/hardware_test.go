package kernelcheck

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// These tests stand in for what no interpreter shows: sums as long as a real model's, made as roughly as hardware may make them.

// trialOf gives a kernel buffers that lie one after another.
func trialOf(t *testing.T, kernel string) (*Trial, *program.Program) {
	m, err := ir.Parse("dscc 2\n" + kernel)
	if err != nil {
		t.Fatal(err)
	}
	f := m.Kernels[0]
	p := &program.Program{Kernels: []program.Kernel{{Name: f.Name, Tasks: 1}}}
	trial := &Trial{Kernel: p.Kernels[0], Func: f, Origin: `module "layer.0"`}
	for _, v := range slices.Concat(f.Args(), f.Results) {
		trial.Call.Buffers, p.ArenaBytes = append(trial.Call.Buffers, program.Span{Offset: p.ArenaBytes, Bytes: v.Bytes()}), p.ArenaBytes+v.Bytes()
	}
	return trial, p
}

// checkWith runs a trial on a Go function of its arguments, which gives its one result.
func checkWith(t *testing.T, trial *Trial, p *program.Program, kernel func(args [][]float64) []float64) Verdict {
	v := Verdict{Trial: trial}
	v.Coverage, v.Err = trial.Check(t.Context(), InMemory(p, func(_ program.Kernel, buffers [][]byte) error {
		var args [][]float64
		for i, arg := range trial.Func.Args() {
			args = append(args, (&ir.Tensor{Type: arg.Type, Data: buffers[i]}).Floats())
		}
		copy(buffers[len(args)], ir.TensorOf(trial.Func.Results[0].Type, kernel(args)...).Data)
		return nil
	}))
	return v
}

// Interpreting is a device on which the IR's interpreter runs a trial's kernel.
func Interpreting(trial *Trial, p *program.Program) Device {
	return InMemory(p, func(_ program.Kernel, buffers [][]byte) error {
		var args []*ir.Tensor
		for i, arg := range trial.Func.Args() {
			args = append(args, &ir.Tensor{Type: arg.Type, Data: slices.Clone(buffers[i])})
		}
		for i, result := range interp.Call(trial.Func, args) {
			copy(buffers[len(args)+i], result.Data)
		}
		return nil
	})
}

// truncatedSum is a tensor core's: each group of terms and the sum so far are cut to some bits below the largest of them.
// That is the model of MMA-Sim (Xie et al., 2025), which has the hardware's bits, and gives the groups and the bits below.
func truncatedSum(terms []float64, group, bits int) (total float64) {
	cut := func(x, largest float64, bits int) float64 {
		_, exponent := math.Frexp(largest)
		unit := math.Ldexp(1, exponent-1-bits)
		return math.Trunc(x/unit) * unit
	}
	for chunk := range slices.Chunk(terms, group) {
		largest := max(math.Abs(total), slices.Max(chunk), -slices.Min(chunk))
		total = cut(total, largest, bits)
		for _, term := range chunk {
			total += cut(term, largest, bits)
		}
		total = cut(total, total, min(bits, 23))
	}
	return total
}

func TestLongSums(t *testing.T) {
	const n, kTile = 3, 64
	fp8 := func(group int) func([]float64) float64 {
		return func(terms []float64) (total float64) {
			for tile := range slices.Chunk(terms, 128) {
				total = float64(float32(total + truncatedSum(tile, group, 13)))
			}
			return total
		}
	}
	ada8, hopper8 := fp8(16), fp8(32)
	ampere := func(terms []float64) float64 { return truncatedSum(terms, 8, 24) }
	hopper := func(terms []float64) float64 { return truncatedSum(terms, 16, 25) }
	for _, c := range []struct {
		dtype    string
		k        int
		operands string // abs makes every truncation fall the same way
		sum      func([]float64) float64
	}{
		{"bf16", 128256, "copy", ampere}, {"bf16", 14336, "abs", ampere}, {"f16", 64, "abs", ampere}, {"f16", 14336, "abs", hopper},
		{"e4m3", 14336, "copy", hopper8}, {"e4m3", 1024, "abs", hopper8}, {"e4m3", 128, "abs", ada8}, {"e5m2", 1024, "copy", ada8},
	} {
		trial, p := trialOf(t, fmt.Sprintf(`kernel @k matmul[1,%[3]d,%[3]d] {
			%%a = arg : %[1]s[%[3]d,%[2]d]
			%%b = arg : %[1]s[%[2]d,%[3]d]
			%%x = %[4]s %%a
			%%y = %[4]s %%b
			%%c = matmul %%x, %%y
			yield %%c
		}`, c.dtype, c.k, n, c.operands))
		for name, damage := range map[string]func(terms []float64){
			"right":            func([]float64) {},
			"a dropped k-tile": func(terms []float64) { clear(terms[c.k-kTile:]) },
		} {
			v := checkWith(t, trial, p, func(args [][]float64) (product []float64) {
				terms := make([]float64, c.k)
				for i := range n * n {
					for p := range terms {
						if terms[p] = args[0][i/n*c.k+p] * args[1][p*n+i%n]; c.operands == "abs" {
							terms[p] = math.Abs(terms[p])
						}
					}
					damage(terms)
					product = append(product, c.sum(terms))
				}
				return product
			})
			if v.IsWrong() == (name == "right") || v.Vacuous != nil {
				t.Errorf("%s, %s of %d terms: %s gives %v, with %+v", c.operands, c.dtype, c.k, name, v.Err, v.Coverage)
			}
		}
	}
}

func TestOnlineSoftmax(t *testing.T) {
	const queries, keys, width, kTile = 4, 8192, 8, 64
	trial, p := trialOf(t, `kernel @k chain[1,4,8] {
		%q = arg : bf16[4,8]
		%k = arg : bf16[8,8192]
		%v = arg : bf16[8192,8]
		%product = matmul %q, %k transient
		%scale = const : f32[] = 0.375
		%scores = mul %product, %scale
		%greatest = reduce_max %scores axes=[1] running
		%shifted = sub %scores, %greatest
		%weights = exp %shifted
		%total = reduce_sum %weights axes=[1]
		%rounded = cast %weights : bf16[4,8192]
		%sum = matmul %rounded, %v
		%mean = div %sum, %total
		yield %mean
	}`)
	round := rounder(ir.BF16)
	for name, valuesOf := range map[string]func(tile int) int{
		"right":         func(tile int) int { return tile },
		"a stale stage": func(tile int) int { return tile - 2*(tile/(keys/kTile-1)) },
	} {
		v := checkWith(t, trial, p, func(args [][]float64) (result []float64) {
			for query := range queries {
				greatest, total, sums := math.Inf(-1), 0.0, make([]float64, width)
				for key := range keys {
					score := 0.0
					for i := range width {
						score += 0.375 * args[0][query*width+i] * args[1][i*keys+key]
					}
					shrink := math.Exp(greatest - max(greatest, score))
					greatest = max(greatest, score)
					weight := math.Exp(score-greatest) * (1 + 0x1p-21)
					total = total*shrink + weight
					for i := range sums {
						sums[i] = sums[i]*shrink + round(between(weight, weight)).low*args[2][(valuesOf(key/kTile)*kTile+key%kTile)*width+i]
					}
				}
				for _, sum := range sums {
					result = append(result, sum/total)
				}
			}
			return result
		})
		if v.IsWrong() == (name == "right") || v.Vacuous != nil {
			t.Errorf("%s gives %v, with %+v", name, v.Err, v.Coverage)
		}
	}
}

func TestSamplesReachEveryTileAndFragment(t *testing.T) {
	const m, n, tileRows, tileColumns = 8190, 14330, 128, 256
	trial, _ := trialOf(t, `kernel @k matmul[1,8190,14330] {
		%a = arg : bf16[8190,16]
		%b = arg : bf16[16,14330]
		%c = matmul %a, %b
		yield %c
	}`)
	trial.Kernel.Schedule = program.KernelSchedule{TileRows: tileRows, TileColumns: tileColumns}
	if err := trial.Expect(); err != nil {
		t.Fatal(err)
	}
	tiles, fragments, lanes, elements := map[[2]int]bool{}, map[[2]int]bool{}, map[[2]int]bool{}, map[int]bool{}
	for _, s := range trial.rounds[0].want[0] {
		row, column := s.at/n, s.at%n
		tiles[[2]int{row / tileRows, column / tileColumns}], elements[s.at] = true, true
		fragments[[2]int{row % tileRows / 8, column % tileColumns / 8}], lanes[[2]int{row % 8, column % 8}] = true, true
	}
	if len(tiles) != 64*56 || len(fragments) != 16*32 || len(lanes) != 8*8 || !elements[0] || !elements[n-1] || !elements[(m-1)*n] || !elements[m*n-1] {
		t.Errorf("the samples reach %d tiles, %d fragments and %d places in a fragment, or miss a corner", len(tiles), len(fragments), len(lanes))
	}
}

func TestAResultMayBeLargerThanTheDomain(t *testing.T) {
	trial, p := trialOf(t, `kernel @k matmul[1,16,8] {
		%a = arg : bf16[16,1088]
		%b = arg : bf16[1088,8]
		%c = matmul %a, %b
		%wide = cast %b : f32[1088,8]
		%runs = reshape %wide : f32[17,64,8]
		%sums = reduce_sum %runs axes=[1]
		yield %c, %sums
	}`)
	if c, err := trial.Check(t.Context(), Interpreting(trial, p)); err != nil || c.Compared != c.Elements {
		t.Errorf("%v, with %+v", err, c)
	}
}

func TestVacuousResultsAreNoticed(t *testing.T) {
	trial, p := trialOf(t, `kernel @k map[64] {
		%x = arg : f32[64]
		%zero = sub %x, %x
		%nan = div %zero, %zero
		%y = exp %x
		yield %zero, %y, %nan
	}`)
	v := checkWith(t, trial, p, func([][]float64) []float64 { return make([]float64, 64) })
	if !slices.Equal(v.Vacuous, []int{0, 2}) {
		t.Errorf("the vacuous results are %v", v.Vacuous)
	}
	if m, ok := errors.AsType[*Mismatch](v.Err); !ok || m.Result != 1 || m.Got != "left unwritten" || m.Wrong != 64 {
		t.Errorf("a result that is not written gives %v", v.Err)
	}
}

// Without bounds, an op would stop every program that has it.
func TestEveryElementwiseOpAdmitsItsDefinition(t *testing.T) {
	for _, op := range ir.Ops() {
		if op.Class() != ir.Elementwise {
			continue
		}
		tried := false
		for _, dtype := range ir.DTypes() {
			for _, expression := range []string{"%x", "%x, %y", "%c, %x, %y", "%x : i32[99]", "%x : bool[99]", "%x : f16[99]"} {
				text := fmt.Sprintf("kernel @k map[99] {\n%%c = arg : bool[99]\n%%x = arg : %v[99]\n%%y = arg : %[1]v[99]\n%%z = %v %s\nyield %%z\n}", dtype, op, expression)
				if _, err := ir.Parse("dscc 2\n" + text); err != nil || dtype == ir.F64 {
					continue // the op does not take those
				}
				tried = true
				trial, p := trialOf(t, text)
				if _, err := trial.Check(t.Context(), Interpreting(trial, p)); err != nil {
					t.Errorf("%v for\n%s", err, text)
				}
			}
		}
		if !tried {
			t.Errorf("%v was not tried", op)
		}
	}
}
