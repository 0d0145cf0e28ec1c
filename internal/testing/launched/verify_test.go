package launched

import (
	"os"
	"strings"
	"testing"
)

func TestRank0AloneVerifies(t *testing.T) {
	needLaunchers(t)
	const model = "testdata/verify/student.onnx"
	dir := t.TempDir()
	check(os.WriteFile(dir+"/data.csv", []byte(strings.Repeat("1,2,3,4,5,6,7,8,0\n8,6,4,2,1,3,5,7,2\n", 4)), 0o666))
	check(os.WriteFile(dir+"/student.onnx", []byte(strings.ReplaceAll(contents(model), "Tanh", "Relu")), 0o666))
	check(os.WriteFile(dir+"/student.onnx.record", []byte(contents(model+".record")), 0o666))
	job := "--loss cross_entropy --label last --steps 1 --set train_batch_size=8 --data " + dir + "/data.csv"
	eachLibrary(t, func(t *testing.T, mpirun string) {
		wantOnce(t, succeed(t, words(mpirun, "-n 2", binary, "train", model, job)...).stderr, "agrees with PyTorch")
		r := run(t, words(mpirun, "-n 2", binary, "train", dir+"/student.onnx", job)...)
		if wantOnce(t, r.stderr, "would not train as it does in PyTorch"); r.status != 1 || strings.Contains(r.stderr, "step 1/") {
			t.Errorf("got %+v", r)
		}
	})
}
