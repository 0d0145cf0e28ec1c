// Package meshes trains random models under random meshes, and compares each with one rank. It also damages the
// reductions of real programs, to show that the verifier notices. It has only tests.
//
//	go test ./internal/testing/meshes -seeds 2000             more draws
//	go test ./internal/testing/meshes -compiled               in generated code, and not the interpreter
//	go test ./internal/testing/meshes -choices 'tensor=2 …'   the draw that a failure printed
package meshes
