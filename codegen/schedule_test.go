package codegen

import (
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
)

func TestARecordedScheduleGivesTheSameCode(t *testing.T) {
	m := everyNestAndType(t)
	for _, name := range []string{"sse4", "avx512bf16", "sm_80", "sm_90a"} {
		to, first := generateFor(t, m, name)
		schedules := Schedules{}
		for _, k := range first.Kernels {
			schedules[k.Name] = k.Schedule
		}
		if second, err := GenerateWith(m, to, schedules); err != nil || !slices.Equal(first.Units, second.Units) {
			t.Errorf("%v: the code differs (%v)", to, err)
		}
	}
}

func TestTheMicrokernelHasTheSchedulesShape(t *testing.T) {
	m := parse(t, strings.ReplaceAll(matMulKernel, "T", "f32"))
	for _, tile := range [][2]int{{4, 3}, {14, 1}, {1, 7}} {
		rows, columns := tile[0], 8*tile[1]
		code, err := GenerateWith(m, target.AVX2, Schedules{"matmul_f32": {TileRows: rows, TileColumns: columns,
			StripRows: rows, BlockRows: rows, BlockColumns: columns, KTile: 32, PrefetchInterval: 32, Unroll: 1}})
		if err != nil {
			t.Fatal(err)
		}
		if got := strings.Count(code.Units[0], "call <8 x float> @llvm.fma"); got != rows*tile[1] {
			t.Errorf("a tile of %d rows and %d vectors has %d multiply-adds", rows, tile[1], got)
		}
	}
}

func TestInvalidSchedulesAreRefused(t *testing.T) {
	type schedule = program.KernelSchedule
	m := parse(t, strings.NewReplacer("T", "bf16", "S", "f32", "19", "1024").Replace(mapKernel+rowsKernel+matMulKernel))
	for _, c := range []struct {
		target, kernel string
		change         func(s *schedule)
		want           string
	}{
		{"avx2", "matmul_bf16", func(s *schedule) { *s = schedule{} }, "tile_rows is 0 in its schedule, and must be from 1 to 16"},
		{"avx2", "matmul_bf16", func(s *schedule) { s.TileRows = 7 }, "a tile of 16 columns to fit in 16 registers"},
		{"avx2", "matmul_bf16", func(s *schedule) { s.TileColumns = 12 }, "tile_columns is 12 in its schedule, and must be a multiple of 8 from 8 to 72"},
		{"avx2", "matmul_bf16", func(s *schedule) { s.KTile = -16 }, "k_tile is -16"},
		{"avx2", "matmul_bf16", func(s *schedule) { s.BlockRows = 12 << 40 }, "must be a multiple of 12 from 12 to 12"},
		{"avx2", "matmul_bf16", func(s *schedule) { s.LeftInPlace = true }, "this left operand must be packed"},
		{"avx2", "matmul_bf16", func(s *schedule) { s.Warps = 4 }, "warps is 4 in its schedule, and must be left out"},
		{"avx2", "rows_bf16", func(s *schedule) { s.Lanes = 32 }, "a power of two from 1 to 16"},
		{"sm_80", "map_bf16", func(s *schedule) { s.Team = 32 }, "the kernel reduces no columns"},
		{"sm_80", "rows_bf16", func(s *schedule) { s.Team = 64 }, "within one warp, or all 32 threads of the block"},
		{"sm_80", "matmul_bf16", func(s *schedule) { s.Stages = 7 }, "needs 114688 bytes of shared memory, and a block on sm_80 has 101376"},
		{"sm_80", "matmul_bf16", func(s *schedule) { s.Persistent = true }, "TMA cannot fetch these operands"},
		{"sm_80", "matmul_bf16", func(s *schedule) { s.PingPong = true }, "left out unless the block is persistent"},
		{"sm_90a", "matmul_bf16", func(s *schedule) { s.Persistent, s.PingPong, s.Warps, s.Stages = false, false, s.TileRows/16, 2 }, "at least 3, to fetch while it multiplies"},
		{"sm_90a", "matmul_bf16", func(s *schedule) { s.Persistent, s.PingPong, s.Warps, s.TileRows = false, false, 8, 64 }, "one for each 16 rows of the tile"},
		{"sm_90a", "matmul_bf16", func(s *schedule) { s.Persistent, s.Warps = true, 4 }, "8 in a persistent block"},
		{"sm_90a", "matmul_bf16", func(s *schedule) { s.Persistent, s.PingPong, s.TileRows, s.TileColumns = true, true, 128, 192 }, "enough for 24576 sums"},
		{"sm_90a", "absent", func(*schedule) {}, `there is a schedule for "absent", but no kernel of that name`},
	} {
		to, code := generateFor(t, m, c.target)
		s := code.Kernels[max(slices.IndexFunc(code.Kernels, func(k program.Kernel) bool { return k.Name == c.kernel }), 0)].Schedule
		c.change(&s)
		if _, err := GenerateWith(m, to, Schedules{c.kernel: s}); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s on %v: got %v, want %s", c.kernel, to, err, c.want)
		}
	}
}

func TestAProgramRecordsEachKernelsScheduleForItsOwnProcessor(t *testing.T) {
	m := parse(t, strings.ReplaceAll(matMulKernel+mapKernel, "T", "f32"))
	m.Kernels[1].Host = true
	given, p := program.KernelSchedule{Lanes: 4, TaskElements: 20}, &program.Program{HostBytes: 64}
	if _, _, err := ForProgram(p, m, target.Target{Arch: target.PTX, SM: "sm_80"}, Schedules{"map_f32": given}); err != nil {
		t.Fatal(err)
	}
	var stored []program.Kernel
	text, err := json.Marshal(p.Kernels)
	if err := errors.Join(err, json.Unmarshal(text, &stored)); err != nil || !reflect.DeepEqual(stored, p.Kernels) {
		t.Fatalf("%s is read back as %+v (%v)", text, stored, err)
	}
	if stored[0].Schedule.Warps != 4 || stored[1].Schedule != given || !stored[1].Host {
		t.Errorf("the kernels are %s", text)
	}
}
