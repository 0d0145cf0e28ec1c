package cpu

import (
	"errors"
	"os"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
)

// trace counts the runs of each of its tasks, and notes the scratch and the first task of the last one. Like generated
// code, it would run a task even if its range were empty.
const kernels = `
define void @trace(i64** %buffers, i64 %begin, i64 %end, i8* %scratch) {
entry:
  %out = load i64*, i64** %buffers
  %mark = ptrtoint i8* %scratch to i64
  br label %loop
loop:
  %i = phi i64 [%begin, %entry], [%next, %loop]
  %place = mul i64 %i, 3
  %runs = getelementptr i64, i64* %out, i64 %place
  %old = load i64, i64* %runs
  %new = add i64 %old, 1
  store i64 %new, i64* %runs
  %where = getelementptr i64, i64* %runs, i64 1
  store i64 %mark, i64* %where
  %first = getelementptr i64, i64* %runs, i64 2
  store i64 %begin, i64* %first
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}
`

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func testLibrary(t *testing.T, cpu target.Target) *Library {
	llvm, err := toolchain.Find(cpu)
	if err != nil {
		t.Fatalf("run make test, which installs LLVM: %v", err)
	}
	path := must(llvm.Build(t.Context(), cpu, append(must(codegen.Generate(&ir.Module{}, cpu))(t).Units, kernels)))(t)
	l := must(Load(must(os.ReadFile(path))(t)))(t)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestEachTaskRunsOnceOnAThreadWithItsOwnScratch(t *testing.T) {
	const much, launches = 1 << 40, 50
	l := testLibrary(t, target.Host())
	for _, c := range []struct{ threads, tasks, work, want int }{
		{1, 7, much, 1}, {3, 7, much, 3}, {5, 2, much, 2}, {4, 7, 100, 1}, {4, 7, 2 * workPerThread, 2}, {2, 0, much, 0},
	} {
		p := &program.Program{ArenaBytes: 257, Kernels: []program.Kernel{{Name: "trace", Tasks: c.tasks, Work: c.work, Scratch: 100}}}
		d := must(New(l, p, Options{Threads: c.threads, Spin: time.Microsecond}))(t)
		launch := must(d.Bind(program.Instr{Op: ir.OpCall, Buffers: []program.Span{{Offset: 64, Bytes: 24 * c.tasks}}}))(t)
		for range launches {
			if err := launch(); err != nil {
				t.Fatal(err)
			}
		}
		arena, marks := int64(address(d.Arena())), ir.Tensor{Type: ir.TypeOf(ir.I64, 24), Data: d.Arena()[64:]}
		const firstScratch, scratchBytes = 320, 128
		shares := 0
		for i := range c.tasks {
			if marks.Int(3*i+2) == int64(i) {
				shares++
			}
			// A share runs on its own thread, or on the caller's if that one is late.
			runs, scratch := marks.Int(3*i), marks.Int(3*i+1)-arena
			if runs != launches || scratch != firstScratch && scratch != int64(firstScratch+(shares-1)*scratchBytes) {
				t.Errorf("%+v: task %d ran %d times, and had scratch at %d", c, i, runs, scratch)
			}
		}
		if shares != c.want || marks.Int(3*c.tasks) != 0 || arena%hugePage != 0 || Footprint(p, c.threads) != firstScratch+c.threads*scratchBytes {
			t.Errorf("%+v: there were %d shares, the task past the end ran %d times, and the arena is at %#x", c, shares, marks.Int(3*c.tasks), arena)
		}
		if err := d.Close(); err != nil {
			t.Error(err)
		}
	}
}

func TestTheTailsOfALargeKernelRunOnceOnAnyThread(t *testing.T) {
	const threads, tasks, launches = 5, 43, 200
	p := &program.Program{ArenaBytes: 24 * (tasks + 1), Kernels: []program.Kernel{{Name: "trace", Tasks: tasks, Work: 1 << 40}}}
	d := must(New(testLibrary(t, target.Host()), p, Options{Threads: threads, Spin: time.Microsecond}))(t)
	defer d.Close()
	launch := must(d.Bind(program.Instr{Op: ir.OpCall, Buffers: []program.Span{{Bytes: 24 * tasks}}}))(t)
	for range launches {
		if err := launch(); err != nil {
			t.Fatal(err)
		}
	}
	marks, calls := ir.Tensor{Type: ir.TypeOf(ir.I64, 3*(tasks+1)), Data: d.Arena()}, map[int64]bool{}
	for i := range tasks {
		if calls[marks.Int(3*i+2)] = true; marks.Int(3*i) != launches {
			t.Errorf("task %d ran %d times in %d launches", i, marks.Int(3*i), launches)
		}
	}
	if len(calls) != 2*threads || marks.Int(3*tasks) != 0 {
		t.Errorf("there were %d calls, and the task past the end ran %d times", len(calls), marks.Int(3*tasks))
	}
}

func TestRefusals(t *testing.T) {
	if _, err := Load([]byte("no shared object")); err == nil {
		t.Error("text was loaded as code")
	}
	l := testLibrary(t, target.Host())
	if _, err := New(l, &program.Program{ArenaBytes: 1 << 60}, Options{}); !errors.Is(err, ErrNoMemory) {
		t.Errorf("an exabyte arena gave %v", err)
	}
	d := must(New(l, &program.Program{Kernels: []program.Kernel{{Name: "absent"}}}, Options{}))(t)
	defer d.Close()
	if _, err := d.Bind(program.Instr{}); err == nil || !strings.Contains(err.Error(), `no kernel "absent"`) {
		t.Errorf("a missing kernel gave %v", err)
	}
}

func TestAvailableMemoryIsTheTightestLimit(t *testing.T) {
	const meminfo = "MemTotal:  900 kB\nMemAvailable:     8 kB\n"
	for want, files := range map[int]map[string]string{
		0:    {},
		8192: {"proc/meminfo": meminfo, "proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"},
		4000: {
			"proc/meminfo": meminfo, "proc/self/cgroup": "0::/jobs/mine\n", "sys/fs/cgroup/jobs/mine/memory.max": "7000\n",
			"sys/fs/cgroup/jobs/memory.max": "5000\n", "sys/fs/cgroup/jobs/memory.stat": "anon_thp 7\nanon 1000\nfile 3000\n",
		},
		500: {
			"proc/meminfo": meminfo, "proc/self/cgroup": "5:cpu:/a\n4:memory:/docker/a\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "600\n", "sys/fs/cgroup/memory/memory.stat": "total_rss 100\n",
		},
	} {
		root := fstest.MapFS{}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got, known := availableMemory(root); got != want || known != (want > 0) {
			t.Errorf("got %d, %v; want %d", got, known, want)
		}
	}
}
