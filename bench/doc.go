// Package bench times each family of kernels, and holds the script that times a step beside PyTorch's.
// Run them all with make bench.
package bench
