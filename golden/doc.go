// Package golden holds golden-file tests: txtar archives that each open with what they show.
//
//	passes/PASS/*.txtar   IR before and after a pass, or the message with which it refuses
//	models/*.ir           models that several of those archives share
//	malformed/*.txtar     pairs of NAME.ir and NAME.error, for the parser and the verifier
//	llvm/*.txtar          kernel.ir, and its LLVM IR for each target that has a TARGET.ll
//
// To add a test, write its inputs, run
//
//	go test ./golden -update
//
// and read what that wrote. A pass that must keep a program's meaning is also checked against the
// interpreter, so -update cannot record a wrong result of one.
//
// # Archives of passes
//
// The inputs are job, before.ir and, if the defaults will not do, a DeepSpeed config.json.
// Each line of job is a key, a colon and some words:
//
//	run: elide bucket     the passes to run; the last names the archive's folder
//	through: fuse         in place of run: the whole pipeline, as far as this pass
//	model: two_layers.ir  in place of before.ir: a file in models
//	show: backward        print only these functions, and the kernels that they call
//	ranks: 2
//	target: sm_80
//	loss: cross_entropy
//	freeze: *.bias
//	trainable: head.*
//	output: total
//	outputs: logits
//
// The outputs are any warnings, and then after.ir or, after the memory pass, a listing of the
// program. An archive whose name begins with refuse_ has an error in their place.
package golden
