package main

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

var digitNames = strings.Fields("zero one two three four five six seven eight nine")

// digitsTable writes the first digits as a German spreadsheet would, with its columns in some order.
func digitsTable(t *testing.T, rows int, columns []int) string {
	tensors, text := readTensors(t, digits), "Ziffern\r\n"
	for _, column := range columns {
		text += fmt.Sprint("p", column, ";")
	}
	text += "Ziffer\r\n"
	for row := range rows {
		for _, column := range columns {
			text += strings.Replace(strconv.FormatFloat(tensors["x"].Float(64*row+column), 'f', -1, 64), ".", ",", 1) + ";"
		}
		text += digitNames[tensors["labels"].Int(row)] + "\r\n"
	}
	return tempFile(t, "digits.csv", text)
}

func TestTableTrainsAsTensorsDo(t *testing.T) {
	const rows = 100
	var columns []int
	for i := range 64 {
		columns = append(columns, i)
	}
	table, tensors := digitsTable(t, rows, columns), edited(t, digits, firstRows(rows))
	slices.Reverse(columns)
	reversed, dir := digitsTable(t, rows, columns), t.TempDir()
	fromTable, fromTensors := filepath.Join(dir, "a.safetensors"), filepath.Join(dir, "b.safetensors")
	expect(t, command(t, "train", mlp, mlpJob, "--data", table, "--label", "Ziffer", "--classes", strings.Join(digitNames, ","), "--save", fromTable), 0)
	expect(t, command(t, "train", mlp, mlpJob, "--data", tensors, "--save", fromTensors), 0)

	// The weights remember the columns and the classes.
	got := expect(t, command(t, "eval", mlp, mlpJob, "--data", reversed, "--label", "ziffer", "--weights", fromTable, "--json"), 0)
	want := expect(t, command(t, "eval", mlp, mlpJob, "--data", tensors, "--weights", fromTensors, "--json"), 0)
	exported, compiled := filepath.Join(dir, "trained.onnx"), filepath.Join(dir, "compiled")
	expect(t, command(t, "export", mlp, "--weights", fromTable, "-o", exported), 0)
	expect(t, command(t, "compile", exported, mlpJob, "-o", compiled), 0)
	for _, model := range []string{exported, compiled} { // and so does what is made from them
		if got := expect(t, command(t, "eval", model, mlpJob, "--data", reversed, "--label", "ziffer", "--json"), 0); got != want {
			t.Errorf("%s gives %s, want %s", model, got, want)
		}
	}
	if got != want || !strings.Contains(got, `"samples":100}`) {
		t.Errorf("the table gives %s, and the tensors %s", got, want)
	}
	expect(t, command(t, "predict", mlp, "--data", reversed, "--weights", fromTable, "-o", fromTable), 2, "would overwrite")
}

// measurements writes a table for tinyModel, with its columns in some order. Their names imply none.
func measurements(t *testing.T, order ...int) string {
	names, text := []string{"width", "age", "mass", "label"}, ""
	for row := range 9 {
		for _, column := range order {
			switch {
			case row == 0:
				text += names[column] + ","
			case names[column] == "label":
				text += fmt.Sprint(row%3, ",")
			default:
				text += fmt.Sprint(row*(column+2)%7, ",")
			}
		}
		text += "\n"
	}
	return tempFile(t, "table.csv", text)
}

func TestTheOrderOfColumnsChangesNothing(t *testing.T) {
	t.Parallel()
	job, tables := words(tinyModel, "--loss", "cross_entropy"), []string{measurements(t, 0, 1, 2, 3), measurements(t, 3, 2, 0, 1)}
	var results []string
	for i, table := range tables {
		weights, predictions, other := filepath.Join(t.TempDir(), "w"), filepath.Join(t.TempDir(), "p"), tables[1-i]
		expect(t, command(t, "train", job, "--data", table, "--eval-data", other, "--save", weights), exitOK, `"age", "mass", "width"`)
		loss := expect(t, command(t, "eval", job, "--data", other, "--weights", weights, "--json"), exitOK)
		expect(t, command(t, "predict", tinyModel, "--data", table, "--weights", weights, "-o", predictions), exitOK)
		results = append(results, loss+string(readFile(t, weights))+string(readFile(t, predictions)))
	}
	if results[0] != results[1] {
		t.Errorf("one order gives %q, and the other %q", results[0], results[1])
	}
	expect(t, command(t, "eval", job, "--data", tables[0]), exitBadInput, "--column-order file")
}

// The first release fed a table's columns in the file's order. Its weights record that order, and its checkpoints do not.
func TestWhatTheFirstReleaseTrainedOnATable(t *testing.T) {
	t.Parallel()
	const sample = formats + "table-1/"
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(sample)))
	wantClose := func(gotPath, wantPath string) {
		got := readTensors(t, gotPath)
		for name, want := range readTensors(t, wantPath) {
			if !slices.EqualFunc(got[name].Floats(), want.Floats(), func(a, b float64) bool { return math.Abs(a-b) < 1e-5 }) {
				t.Errorf("%s is %v, and %s has %v", name, got[name].Floats(), wantPath, want.Floats())
			}
		}
	}
	expect(t, command(t, "predict", tinyModel, "--data", measurements(t, 2, 3, 1, 0), "--weights", sample+"after-4.safetensors", "-o", dir+"/p"), exitOK)
	wantClose(dir+"/p", sample+"predictions.safetensors")

	resume := words("train", tinyModel, "--loss", "cross_entropy", "--data", sample+"table.csv", "--steps", "4", "--checkpoint-dir", dir, "--resume", "--save", dir+"/w")
	expect(t, command(t, resume, "--column-order", "file"), exitOK, "after step 2")
	wantClose(dir+"/w", sample+"after-4.safetensors")
}

func TestPaddingIsNotCounted(t *testing.T) {
	t.Parallel()
	padded := func(withMask, withLabels bool) string {
		return edited(t, opticks, func(tensors map[string]*ir.Tensor) {
			firstRows(8)(tensors)
			ids := tensors["input_ids"]
			mask, labels := ir.NewTensor(ir.Type{DType: ir.Bool, Shape: ids.Shape}), ir.NewTensor(ids.Type)
			for i := range ids.Size() {
				if labels.SetInt(i, ir.IgnoreLabel); i%ids.Shape[1] < 5+i/ids.Shape[1] {
					mask.SetInt(i, 1)
					labels.SetInt(i, ids.Int(i))
				}
			}
			if withMask {
				tensors["attention_mask"], labels = mask, ids
			}
			if withLabels {
				tensors["labels"] = labels
			}
		})
	}
	eval := words("eval", gpt2, "--loss", "causal_lm", "--json", "--data")
	want := expect(t, command(t, eval, padded(false, true)), exitOK)
	for _, file := range []string{padded(true, false), padded(true, true)} {
		if got := expect(t, command(t, eval, file), exitOK); got != want {
			t.Errorf("with a mask, got %s; with labels of -100, %s", got, want)
		}
	}
}

func TestDropLast(t *testing.T) {
	dir := t.TempDir()
	folder, log := filepath.Join(dir, "mlp"), filepath.Join(dir, "log")
	job := words(mlpJob, "--set", "scheduler={type:'WarmupDecayLR',params:{warmup_max_lr:0.01,warmup_num_steps:2,total_num_steps:'auto'}}")
	expect(t, command(t, "compile", mlp, mlpJob, "-o", folder), 0)
	batch := 0
	_, _ = fmt.Sscanf(strings.Split(expect(t, command(t, "plan", folder), 0), "Batch")[1], "%d", &batch)
	few := edited(t, digits, firstRows(2*batch+1))
	for _, test := range []struct {
		args   []string
		steps  int
		notice string
	}{
		{words(mlp, job), 6, "total_num_steps = 6"},
		{words(mlp, job, "--drop-last"), 4, "total_num_steps = 4"},
		{words(folder, "--set", "dataloader_drop_last=true"), 4, ""},
	} {
		expect(t, command(t, "train", test.args, "--data", few, "--epochs", "2", "--log", log), 0, test.notice)
		if steps := len(readLog(t, log)); steps != test.steps {
			t.Errorf("%q takes %d steps; want %d", test.args, steps, test.steps)
		}
	}
}

// writeShapes writes a table whose class is the place of its largest number. The names are not in their sorted order.
func writeShapes(f workspace) {
	text := "width,age,mass,label\n"
	for row := range 96 {
		cells := []int{row % 5, row % 7, row % 4, row % 3}
		cells[row%3] += 8
		text += fmt.Sprintf("%d,%d,%d,%d\n", cells[0], cells[1], cells[2], cells[3])
	}
	f.write("shapes.csv", []byte(text))
}

func TestAModelThatLearntTheFilesOrderDoesNotGetItsColumnsSorted(t *testing.T) {
	f := newFolder(t)
	writeShapes(f)
	const weights = "[0.5, -0.25, 0.125, 0.75, 0.5, -0.5, -0.125, 0.25, 1]"
	f.write("learnt.ir", bytes.Replace(f.read("model.ir"), []byte(weights), []byte("[1, 0, 0, 0, 1, 0, 0, 0, 1]"), 1))
	// This one always answers class 0 in the file's order, which is right for every sample of skewed.csv, and reads nothing.
	f.write("lucky.ir", bytes.Replace(f.read("model.ir"), []byte(weights), []byte("[1, 0, 0, 0, 1, 0, 0, 0, 0]"), 1))
	f.write("skewed.csv", []byte("width,age,mass,label\n"+strings.Repeat("9,1,1,0\n", 40)))
	const job = " --loss cross_entropy --steps 1 --no-save --data "
	for _, plan := range []string{"", " --ranks 2 --set zero_optimization.stage=3", " --no-shuffle --set gradient_accumulation_steps=5"} {
		f.run("train learnt.ir"+job+"shapes.csv"+plan, exitBadInput, "has learnt the columns in the file's order", "--column-order file")
	}
	f.run("train learnt.ir"+job+"shapes.csv --column-order file", exitOK)
	f.run("train learnt.ir"+job+"shapes.csv --column-order name", exitOK)
	f.run("train lucky.ir"+job+"skewed.csv", exitOK)
}

func TestACompiledFolderKeepsTheColumnsAndClassesOfItsWeights(t *testing.T) {
	f := newFolder(t)
	f.write("a.csv", []byte("width,age,mass,label\n1,2,3,low\n5,1,0,mid\n2,7,1,high\n"))
	f.write("b.csv", []byte("mass,label,width,age\n3,low,1,2\n0,mid,5,1\n1,high,2,7\n"))
	const model = " model.ir --loss cross_entropy "
	f.run("train"+model+"--data a.csv --column-order file --classes low,mid,high --save first", exitOK)
	f.run("compile"+model+"--weights first -o once", exitOK)
	f.run("compile once -o compiled", exitOK)
	if got, want := f.run("eval compiled --data b.csv --json", exitOK), f.run("eval"+model+"--data a.csv --weights first --json", exitOK); got != want {
		t.Errorf("the folder gives %s, and its weights give %s", got, want)
	}
	f.run("train"+model+"--data a.csv --weights first --save want", exitOK)
	if f.run("train compiled --data b.csv --save got", exitOK); !bytes.Equal(f.read("got"), f.read("want")) {
		t.Error("the folder trains otherwise than its model and weights")
	}
}
