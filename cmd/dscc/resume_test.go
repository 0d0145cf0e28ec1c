package main

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func TestResumingRefusesAnotherJobUnlessItIsMeant(t *testing.T) {
	f := newFolder(t)
	f.write("other.safetensors", readFile(t, edited(t, tinyData, func(d map[string]*ir.Tensor) { d["x"].SetFloat(100, 7) })))
	f.write("fewer.safetensors", readFile(t, edited(t, tinyData, firstRows(20))))
	f.write("other.ir", bytes.Replace(f.read("model.ir"), []byte("add %kept"), []byte("sub %kept"), 1))
	f.write("wider.ir", bytes.ReplaceAll(f.read("other.ir"), []byte("[2,"), []byte("[4,")))
	f.write("moved.ir", append(f.read("model.ir"), '\n'))
	const job = " --loss mse --data data.safetensors --resume --checkpoint-dir run --steps 4 "
	f.run("train model.ir"+job+"--steps 3 --checkpoint-dir first", exitOK)
	for line, kind := range map[string]string{
		"model.ir" + job + "--data other.safetensors":                "data",
		"model.ir" + job + "--data fewer.safetensors":                "data",
		"model.ir" + job + "--no-shuffle":                            "shuffle",
		"model.ir" + job + "--seed 9":                                "shuffle",
		"model.ir" + job + "--set optimizer.params.lr=0.01":          "schedule",
		"model.ir" + job + "--set scheduler.type=WarmupLR":           "schedule",
		"model.ir" + job + "--set optimizer.params.weight_decay=0.5": "optimizer",
		"other.ir" + job: "model",
		"wider.ir" + job: "model",
		"moved.ir" + job: "",
	} {
		check(t, os.RemoveAll(f.path("run")))
		check(t, os.CopyFS(f.path("run"), os.DirFS(f.path("first"))))
		if kind != "" {
			f.run("train "+line, exitBadInput, "the "+kind+" is not the checkpoint's", "--allow-change "+kind)
			f.wantNames("run/*", "run/step-00000003")
			line += " --allow-change " + kind
		}
		f.run("train "+line, exitOK, "after step 3")
	}
	f.run("train model.ir"+job+"--allow-change weather", exitBadInput, "weather", "schedule")
}

func TestResumingRefusesAnotherLossOfTheSameModel(t *testing.T) {
	f := newFolder(t)
	f.write("two.ir", []byte(strings.NewReplacer("param @w :", "output @z : f32[2,3]\nparam @w :", "store output @y %y",
		"store output @y %y\n%z = sub %kept, %b\nstore output @z %z").Replace(string(f.read("model.ir")))))
	const train = "train two.ir --loss mse --data data.safetensors --resume --checkpoint-dir run "
	f.run(train+"--steps 1", exitOK)
	f.run(train+"--steps 2 --loss-output z", exitBadInput, "--loss-output was absent, and is now z", "--allow-change model")
	f.run(train+"--steps 2 --class-axis 1", exitBadInput, "--class-axis", "--allow-change model")
	f.run(train+"--steps 2 --loss-output z --allow-change model", exitOK, "after step 1")
	f.run(train+"--steps 3 --loss-output z", exitOK, "after step 2")
}
