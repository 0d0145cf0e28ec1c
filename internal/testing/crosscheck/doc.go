// Package crosscheck holds the tests that set the whole compiler against the interpreter: random
// graphs, matmuls at every kind of edge, and each elementwise op on awkward values, for each target.
//
// The tests are seeded. For a longer hunt, pass -rapid.seed and -rapid.checks, which is 3 by default: that is
// the number of whole steps for each target, and the cheaper tests run 10 to 100 times as many.
package crosscheck
