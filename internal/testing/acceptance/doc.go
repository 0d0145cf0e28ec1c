// Package acceptance holds the tests that use the engine as a program would: through the public API,
// with generated code, on several ranks.
//
// A test describes a job (job_test.go), drives its ranks (ranks_test.go), and compares with
// arithmetic or with one rank that takes the whole batch. Each distinct job costs a run of LLVM, so
// tests share the models in models_test.go and their sizes where they can.
package acceptance
