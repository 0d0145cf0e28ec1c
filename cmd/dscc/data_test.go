package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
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
	if got != want || !strings.Contains(got, `"samples":100}`) {
		t.Errorf("the table gives %s, and the tensors %s", got, want)
	}
	expect(t, command(t, "predict", mlp, "--data", reversed, "--weights", fromTable, "-o", fromTable), 2, "would overwrite")
}

func TestDropLast(t *testing.T) {
	dir := t.TempDir()
	folder, log := filepath.Join(dir, "mlp"), filepath.Join(dir, "log")
	job := words(mlpJob, "--set", "scheduler={type:'WarmupDecayLR',params:{warmup_max_lr:1,warmup_num_steps:2,total_num_steps:'auto'}}")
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
