package config

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const keyDropLast = "dataloader_drop_last"

// filePath may be empty, or a number such as a date.
var filePath = kind{want: "a path", example: "PATH", convert: func(value any) (any, bool) {
	if n, ok := value.(float64); ok {
		return strconv.FormatFloat(n, 'f', -1, 64), true
	}
	path, ok := value.(string)
	return path, ok && utf8.ValidString(path) && !strings.ContainsFunc(path, unicode.IsControl)
}}

// Run holds the keys that change no compiled code, so a compiled folder takes any values for them.
type Run struct {
	DropLast    bool // leave out the samples that do not fill an epoch's last batch
	TensorBoard TensorBoard
}

// TensorBoard says whether training writes event files, to the folder JobName in OutputPath.
type TensorBoard struct {
	Enabled             bool
	OutputPath, JobName string
}

func (r resolver) run() Run {
	run := Run{DropLast: get(r.values, keyDropLast, false)}
	if get(r.values, "tensorboard.enabled", false) {
		run.TensorBoard = TensorBoard{true, get(r.values, "tensorboard.output_path", ""), get(r.values, "tensorboard.job_name", "DeepSpeedJobName")}
	}
	return run
}

func (r Run) addTo(root object) {
	if r.DropLast {
		root[keyDropLast] = true
	}
	if b := r.TensorBoard; b.Enabled {
		root["tensorboard"] = object{"enabled": true, "output_path": b.OutputPath, "job_name": b.JobName}
	}
}
